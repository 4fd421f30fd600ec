// One prompt, with its rollouts side by side.

const descending = (figure) => (a, b) => (figure(b) ?? -Infinity) - (figure(a) ?? -Infinity) || 0;
const ascending = (figure) => (a, b) => (figure(a) ?? Infinity) - (figure(b) ?? Infinity) || 0;

const ROLLOUT_ORDERS = {
  "highest score": descending((rollout) => rollout.score),
  "lowest score": ascending((rollout) => rollout.score),
  longest: descending((rollout) => rollout.length),
  shortest: ascending((rollout) => rollout.length),
  "as put": () => 0,
};

function fieldsText(fields) {
  return Object.values(fields).map(nodeText).join("\n");
}

// The rollouts that have the text, or all of them if what they share has it.
function matchingRollouts(content, search) {
  const has = (text) => text.toLowerCase().includes(search.toLowerCase());
  if (!search || has(fieldsText(content.shared))) return content.rollouts;
  return content.rollouts.filter((rollout) => has(`${rollout.key}\n${fieldsText(rollout.fields)}`));
}

// The `leading` field in full, then other texts and images, then short facts, and the rest folded.
function fieldsView(section, fields, leading, colouring) {
  const [main, large, facts, quiet] = [[], [], [], []];
  const hasChat = Object.values(fields).some((node) => node.chat);
  for (const [name, node] of Object.entries(fields)) {
    const isColoured = node.tokens && colouring?.node?.length === node.length;
    const isRole = [...section.prompt_fields, ...section.response_fields].includes(name);
    const isSpare = node.numbers || node["copy of"] || (node.tokens && (leading || hasChat));
    if (name === leading) main.push(nodeView(node, colouring));
    else if (isColoured) large.push([name, node]);
    else if (isSpare || section.quiet.includes(name)) quiet.push([name, node]);
    else if ("image" in node || !("brief" in node)) large.push([name, node]);
    else if (isRole || isFact(section, name, node)) facts.push([name, node]);
    else quiet.push([name, node]);
  }
  const fact = ([name, node]) =>
    html("span", {}, html("small", {}, name), " ", html("bdi", {}, node.brief));
  return [
    main,
    large.map(([name, node]) =>
      html("div", {}, html("small", {}, name), html("div", {}, nodeView(node, colouring))),
    ),
    facts.length > 0 && html("p", { class: "facts" }, facts.map(fact)),
    quiet.length > 0 &&
      folded(counted(quiet.length, "more field"), () => labelled(quiet, colouring)),
  ];
}

// A trainer's bookkeeping, and a summary of a long tensor, are not worth a place beside a rollout.
function isFact(section, name, node) {
  const isBookkeeping =
    section.grouped && /(^|_)(steps?|len|uid|id|metrics)( \(tag\))?$/.test(name);
  return !isBookkeeping && node.brief.length <= 80;
}

// Text is easier to read than ids, unless tokens are being coloured.
function leadingField(names, fields, colouring) {
  const there = names.filter((name) => Object.hasOwn(fields, name) && !fields[name]["copy of"]);
  const isReadable = (name) => typeof fields[name].tokens?.[0] !== "number";
  const isColoured = (name) =>
    fields[name].tokens && fields[name].length === colouring?.node?.length;
  return there.find(isColoured) ?? there.find(isReadable) ?? there[0];
}

function badge(text, kind = "") {
  return html("span", { class: `badge ${kind}` }, text);
}

function rolloutCard(section, group, shared, rollout, colour) {
  const colouring = colour && { ...colour, node: rollout.fields[colour.name] };
  const leading = leadingField(section.response_fields, rollout.fields, colouring);
  // The prompt's tokens are shown again beside a rollout whose colours are for them alone.
  const fits = ([, node]) => node.tokens && node.length === colouring?.node?.length;
  const borrowed = Object.entries(rollout.fields).some(fits)
    ? []
    : Object.entries(shared).filter(fits);
  const fields = { ...rollout.fields, ...Object.fromEntries(borrowed) };
  const standing = rollout.score > group.mean ? "above" : rollout.score < group.mean ? "below" : "";
  const header = html(
    "header",
    {},
    rollout.score !== null &&
      badge(numberText(rollout.score), group.best > group.worst ? standing : ""),
    rollout.fault && badge("NaN or inf", "fault"),
    rollout.length !== null && html("small", {}, `length ${numberText(rollout.length)}`),
    html("small", { class: "key", title: rollout.key }, html("bdi", {}, rollout.key)),
  );
  return html(
    "article",
    { class: "rollout" },
    header,
    fieldsView(section, fields, leading, colouring),
  );
}

function groupFigures(section, group) {
  const change =
    group.change && `${group.change > 0 ? "+" : ""}${numberText(group.change)} since it last ran`;
  return [
    group.mean !== null && html("b", {}, `mean ${numberText(group.mean)}`),
    group.size > 1 &&
      group.mean !== null &&
      group.best === group.worst &&
      badge("no variance", "flat"),
    [cellText(section, section.cells[group.cell]), counted(group.size, "rollout"), change]
      .filter(Boolean)
      .map((text) => html("small", {}, text)),
  ];
}

// `view` has the `search`, the name of the `rollouts`' order, the `colour`'s field, and `onFollow`.
function groupView(section, group, content, view) {
  const numbers = content.rollouts.flatMap((rollout) => rollout.fields[view.colour]?.numbers ?? []);
  const colour = view.colour && { name: view.colour, range: extent(numbers) };
  const rollouts = [...matchingRollouts(content, view.search)].sort(ROLLOUT_ORDERS[view.rollouts]);
  const cards = rollouts.map((rollout) =>
    rolloutCard(section, group, content.shared, rollout, colour),
  );
  const leading = leadingField(section.prompt_fields, content.shared);
  const shared = html("div", { class: "prompt" }, fieldsView(section, content.shared, leading));
  if (!section.grouped) {
    if (leading) cards[0].firstChild.after(shared);
    return cards;
  }
  const follow = view.onFollow && html("button", { click: view.onFollow }, "Follow this prompt");
  const key =
    numbers.length > 0 &&
    html("small", {}, `${colour.name} ${colour.range.map((end) => numberText(end)).join(" to ")}`);
  const header = html("header", {}, groupFigures(section, group), key, follow);
  return html(
    "section",
    { class: "group" },
    header,
    shared,
    html("div", { class: "rollouts" }, cards),
  );
}
