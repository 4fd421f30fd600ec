// Choosing which groups to see: those of a step or of a prompt, searched and sorted.

const GROUPS_AT_ONCE = 12;
const SAMPLES_AT_ONCE = 48;
const GROUP_ORDERS = {
  "as put": () => 0,
  "lowest score": ascending((group) => group.mean),
  "highest score": descending((group) => group.mean),
  "worst rollout": ascending((group) => group.worst),
  "best rollout": descending((group) => group.best),
  "largest fall": ascending((group) => group.change),
  "least variance": ascending((group) => group.spread),
  "most variance": descending((group) => group.spread),
  longest: descending((group) => group.length),
  "NaN first": descending((group) => group.faults),
};
const WITHOUT_GROUPS = ["as put", "lowest score", "highest score", "longest", "NaN first"];

const contentByChunk = new Map();

function contentOf(group) {
  if (!contentByChunk.has(group.chunk))
    contentByChunk.set(group.chunk, unpacked(lineOf("chunks", group.chunk)));
  return contentByChunk.get(group.chunk);
}

function rowsOf(columns) {
  const entries = Object.entries(columns);
  return columns.cell.map((_, at) =>
    Object.fromEntries(entries.map(([name, values]) => [name, values[at]])),
  );
}

// `change` takes some of the state's entries, and in the end leads to a call of `show`.
class Browser {
  constructor(section, change) {
    this.section = section;
    this.change = change;
    this.groups = rowsOf(section.groups);
    this.noun = section.grouped ? "prompt" : "sample";
    this.timesRun = new Map();
    for (const { prompt } of this.groups)
      this.timesRun.set(prompt, (this.timesRun.get(prompt) ?? 0) + 1);
    this.heading = html("div");
    this.list = html("div", { class: section.grouped ? "groups" : "samples" });
    this.footer = html("p");
    this.element = html(
      "div",
      { class: "browser" },
      this.toolbar(),
      this.heading,
      this.list,
      this.footer,
    );
    this.shown = 0;
  }

  get defaults() {
    const last = this.groups.reduce(
      (most, group) => Math.max(most, group.chunk === null ? 0 : group.cell),
      0,
    );
    const cell = this.section.step ? String(last) : "all";
    return { cell, prompt: "", search: "", order: "as put", rollouts: "highest score", colour: "" };
  }

  toolbar() {
    const { section } = this;
    const same = (names) => names.map((name) => [name, name]);
    const chooser = (label, name, options, more = {}) =>
      choice(label, options, (value) => this.change({ [name]: value, ...more }));
    const steps = section.cells.map((cell, at) => [
      at,
      [cell.step, cell.line].filter(Boolean).join(", "),
    ]);
    const orders = section.grouped ? Object.keys(GROUP_ORDERS) : WITHOUT_GROUPS;
    this.choices = {
      cell: chooser("Step", "cell", [["all", "all"], ...steps], { prompt: "" }),
      order: chooser(
        section.grouped ? "Prompts" : "Order",
        "order",
        same(orders.filter((name) => this.canSort(name))),
      ),
      rollouts: chooser("Rollouts", "rollouts", same(Object.keys(ROLLOUT_ORDERS))),
      colour: chooser("Colour tokens by", "colour", [["", "nothing"], ...same(section.colours)]),
    };
    const onInput = () => this.change({ search: this.search.value }, { replace: true });
    this.search = html("input", {
      type: "search",
      placeholder: "Search",
      "aria-label": "Search",
      input: onInput,
    });
    const stepper = (text, label, by) =>
      html("button", { "aria-label": label, click: () => this.stepBy(by) }, text);
    const { cell, order, rollouts, colour } = this.choices;
    return html(
      "div",
      { class: "toolbar" },
      section.step &&
        html(
          "span",
          {},
          cell.element,
          stepper("‹", "Previous step", -1),
          stepper("›", "Next step", 1),
        ),
      this.search,
      order.element,
      section.grouped && rollouts.element,
      section.colours.length > 0 && colour.element,
    );
  }

  canSort(name) {
    if (name === "longest") return this.groups.some((group) => group.length !== null);
    return ["as put", "NaN first"].includes(name) || this.section.score;
  }

  stepBy(count) {
    const { select } = this.choices.cell;
    const next = select.options[select.selectedIndex + count];
    if (next) this.change({ cell: next.value, prompt: "" });
  }

  async show(state) {
    const turn = ++this.shown;
    for (const [name, { select }] of Object.entries(this.choices)) select.value = state[name];
    if (state.prompt) this.choices.cell.select.value = "all";
    this.search.value = state.search;
    const isChosen = (group) =>
      state.prompt
        ? group.prompt === Number(state.prompt)
        : state.cell === "all" || group.cell === Number(state.cell);
    const chosen = this.groups.filter(isChosen);
    const included = chosen.filter((group) => group.chunk !== null);
    const found = await this.searched(included, state.search, turn);
    if (turn !== this.shown) return;
    found.sort(GROUP_ORDERS[state.order]);
    const heading = state.prompt
      ? this.promptHeading(chosen, included)
      : this.stepHeading(state, included);
    const matches =
      state.search &&
      html("p", { role: "status" }, `The search finds ${counted(found.length, this.noun)}.`);
    this.heading.replaceChildren(html("div", {}, heading, matches));
    await this.showFrom(found, 0, state, turn);
  }

  async searched(groups, search, turn) {
    if (!search) return [...groups];
    const found = [];
    for (const group of groups) {
      if (turn !== this.shown) break;
      if (matchingRollouts(await contentOf(group), search).length) found.push(group);
    }
    return found;
  }

  async showFrom(groups, start, state, turn) {
    const end = start + (this.section.grouped ? GROUPS_AT_ONCE : SAMPLES_AT_ONCE);
    const some = groups.slice(start, end);
    const contents = await Promise.all(some.map(contentOf));
    if (turn !== this.shown) return;
    if (!start) {
      this.list.replaceChildren();
      sightings.disconnect();
    }
    const views = some.map((group, at) => {
      const canFollow = !state.prompt && this.timesRun.get(group.prompt) > 1;
      const onFollow = canFollow && (() => this.follow(group));
      return groupView(this.section, group, contents[at], { ...state, onFollow });
    });
    filled(this.list, {}, views);
    this.footer.replaceChildren();
    if (end < groups.length) {
      const more = () => this.showFrom(groups, end, state, turn);
      const button = html(
        "button",
        {},
        `Show more (${(groups.length - end).toLocaleString("en")} left)`,
      );
      button.addEventListener("click", more, { once: true });
      this.footer.append(button);
    }
  }

  follow(group) {
    this.change({ prompt: String(group.prompt), order: "as put", search: "" });
    this.element.scrollIntoView();
  }

  stepHeading(state, included) {
    const cells = state.cell === "all" ? this.section.cells : [this.section.cells[state.cell]];
    const total = cells.reduce((sum, cell) => sum + cell.groups, 0);
    const share =
      included.length < total && `, of which this page has ${included.length.toLocaleString("en")}`;
    return html("p", { class: "count" }, counted(total, this.noun), share);
  }

  promptHeading(chosen, included) {
    const curve = {
      title: "This prompt's score",
      subtitle: "mean ± standard deviation",
      values: [],
      spread: [],
    };
    curve.range = extent(chosen.flatMap((group) => [group.worst, group.best]));
    for (const group of chosen)
      [curve.values[group.cell], curve.spread[group.cell]] = [group.mean, group.spread];
    const toStep = (at) => this.change({ cell: String(at), prompt: "" });
    const share =
      included.length < chosen.length
        ? `, and this page has the rollouts of ${included.length}`
        : "";
    return [
      html(
        "p",
        { class: "count" },
        `One prompt, which ran ${counted(chosen.length, "time")}${share}. `,
        html("button", { click: () => this.change({ prompt: "" }) }, "Back to the step"),
      ),
      html("div", { class: "charts" }, curveChart(this.section, curve, toStep).element),
    ];
  }
}
