// The nodes that values.py makes of stored values.

const TOKENS_A_RUN = 256; // They are coloured once they are in sight, since a step may have millions.

// Orange is below zero and blue above. Where all are on one side, the far end is strongest.
function colourOf(value, [least, most]) {
  if (typeof value !== "number") return "rgb(255 0 160 / 0.8)";
  const size = Math.max(-least, most);
  const strength = size ? (0.6 * Math.abs(value)) / size : 0;
  return value < 0 ? `rgb(240 110 20 / ${strength})` : `rgb(40 130 240 / ${strength})`;
}

// `colouring` has the `name` of a field, its `node` in this sample, and the `range` in the group.
function tokensView(node, colouring) {
  const areIds = typeof node.tokens[0] === "number";
  const texts = areIds ? node.tokens.map((id) => `${id} `) : node.tokens;
  const numbers = colouring?.node?.length === node.length && colouring.node.numbers;
  const coloured = (text, at) => {
    const span = html("span", { title: `${colouring.name}[${at}] = ${numbers[at]}` }, text);
    span.style.background = colourOf(numbers[at], colouring.range);
    return span;
  };
  const attributes = { class: areIds ? "text ids" : "text", dir: "auto" };
  const runs = () =>
    Array.from({ length: Math.ceil(texts.length / TOKENS_A_RUN) }, (_, run) => {
      const start = run * TOKENS_A_RUN;
      const some = texts.slice(start, start + TOKENS_A_RUN);
      return untilSeen(some.join(""), () => some.map((text, at) => coloured(text, start + at)));
    });
  return html(
    "div",
    attributes,
    numbers ? runs() : texts.join(""),
    moreNote(node.length - texts.length),
  );
}

function moreNote(count) {
  return count > 0 && html("small", {}, ` and ${count.toLocaleString("en")} more`);
}

function numbersText({ numbers, length }) {
  const [least, most] = extent(numbers);
  const faults = numbers.filter((value) => typeof value !== "number").length;
  const range =
    least === most ? `all ${numberText(least)}` : `${numberText(least)} to ${numberText(most)}`;
  return [
    counted(length, "number"),
    faults < numbers.length && range,
    faults && `${faults} NaN or infinite`,
  ]
    .filter(Boolean)
    .join(", ");
}

function chatView(node) {
  const turns = node.chat.map(({ role, parts }) => {
    const side = ["user", "human"].includes(role) ? "turn asking" : "turn";
    const shown = parts.map((part) => html("div", {}, nodeView(part)));
    return html("div", { class: side }, html("small", {}, role), shown);
  });
  return html("div", { class: "chat" }, turns, moreNote(node.more));
}

function labelled(pairs, colouring) {
  const entry = ([name, node]) => [html("dt", {}, name), html("dd", {}, nodeView(node, colouring))];
  return html("dl", {}, pairs.map(entry));
}

function nodeView(node, colouring) {
  if ("image" in node)
    return html("img", { src: lineOf("pictures", node.image), alt: node.brief, title: node.brief });
  if (node.tokens) return tokensView(node, colouring);
  if (node.numbers) return numbersText(node);
  if (node.chat) return chatView(node);
  if (node.items) return html("div", {}, labelled(node.items), moreNote(node.more));
  if (node["copy of"]) return html("small", {}, `the same as ${node["copy of"]}`);
  return html(node.text ? "div" : "span", { class: "text", dir: "auto" }, node.text ?? node.brief);
}

// What a search looks through.
function nodeText(node) {
  if (node.tokens) return node.tokens.join(typeof node.tokens[0] === "number" ? " " : "");
  if (node.chat) return node.chat.flatMap((turn) => turn.parts.map(nodeText)).join("\n");
  if (node.items) return node.items.map(([, item]) => nodeText(item)).join("\n");
  return node.text ?? node.brief ?? "";
}
