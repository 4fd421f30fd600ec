// The page of one partition at a time. What is chosen is in the address, so Back and links work.

const index = await unpacked(lineOf("index", 0));
const root = html("main");
let current = null;

function stateInAddress() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function change(entries, { replace = false } = {}) {
  const address = `#${new URLSearchParams({ ...stateInAddress(), ...entries })}`;
  if (replace) location.replace(address);
  else location.assign(address);
}

function pageHeader(section) {
  const tab = (each, at) =>
    html("a", { href: `#partition=${at}`, "aria-current": each === section && "page" }, each.name);
  const share =
    section.included < section.samples &&
    `${section.included.toLocaleString("en")} of them in this page`;
  const facts = [counted(section.samples, "sample"), share, index.where && `where ${index.where}`];
  const notes = [...index.notes, ...section.notes];
  return [
    html(
      "header",
      {},
      html("h1", {}, index.title),
      html("nav", {}, index.sections.map(tab)),
      html("small", {}, facts.filter(Boolean).join(", ")),
    ),
    folded("What this page leaves out", () =>
      html(
        "ul",
        {},
        notes.map((note) => html("li", {}, note)),
      ),
    ),
  ];
}

function overview(section) {
  const row = (kind, cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html(kind, {}, cell.toLocaleString("en"))),
    );
  const rows = section.fields.map((field) => row("td", field));
  const table = () => html("table", {}, row("th", ["field", "type", "samples"]), rows);
  const charts = () =>
    html("div", { class: "charts" }, section.distributions.map(distributionChart));
  return [
    section.distributions.length > 0 && folded("Distributions", charts, !section.step),
    rows.length > 0 && folded(counted(rows.length, "field"), table),
  ];
}

function showPartition(section) {
  const view = { section, browser: new Browser(section, change), marks: [], marked: null };
  function charts(curves) {
    const made = curves.map((curve) =>
      curveChart(section, curve, (at) => change({ cell: at, prompt: "" })),
    );
    for (const { mark } of made) {
      view.marks.push(mark);
      mark(view.marked);
    }
    return html(
      "div",
      { class: "charts" },
      made.map((chart) => chart.element),
    );
  }
  const others = section.curves.filter((curve) => !curve.subtitle);
  root.replaceChildren();
  filled(root, {}, [
    pageHeader(section),
    section.step && [charts(section.curves.filter((curve) => curve.subtitle)), legend(section)],
    html(
      "div",
      { class: "folds" },
      others.length > 0 &&
        folded(counted(others.length, "more curve"), () => charts(others), !section.score),
      overview(section),
    ),
    view.browser.element,
  ]);
  return view;
}

async function show() {
  const asked = stateInAddress();
  const section = index.sections[Number(asked.partition)] ?? index.sections[0];
  if (current?.section !== section) current = showPartition(section);
  const { defaults } = current.browser;
  const state = { ...defaults, ...asked };
  if (state.cell !== "all" && !section.cells[Number(state.cell)]) state.cell = defaults.cell;
  current.marked = state.prompt ? null : Number(state.cell);
  for (const mark of current.marks) mark(current.marked);
  root.setAttribute("aria-busy", "true");
  const address = location.hash;
  await current.browser.show(state);
  if (address === location.hash) root.setAttribute("aria-busy", "false");
}

document.title = `${index.title} · tqlite report`;
document.body.append(root);
window.addEventListener("hashchange", show);
await show();
