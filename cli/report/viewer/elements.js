// Elements, numbers and the page's data. Text only ever becomes text nodes.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

function html(name, attributes = {}, ...children) {
  return filled(document.createElement(name), attributes, children);
}

function svg(name, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

// `makeContent` is not called until it is opened.
function folded(summary, makeContent, isOpen = false) {
  const details = html("details", { open: isOpen && "" }, html("summary", {}, summary));
  const fill = () => filled(details, {}, [makeContent()]);
  if (isOpen) fill();
  else details.addEventListener("toggle", fill, { once: true });
  return details;
}

const replacements = new WeakMap();
const sightings = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    sightings.unobserve(target);
    target.replaceWith(...replacements.get(target)());
  }
});

// The text stands in for what `makeElements` returns, until it comes into sight.
function untilSeen(text, makeElements) {
  const standIn = html("span", {}, text);
  replacements.set(standIn, makeElements);
  sightings.observe(standIn);
  return standIn;
}

// `options` are pairs of a value and its text.
function choice(label, options, onChange) {
  const entries = options.map(([value, text]) => html("option", { value }, text));
  const select = html(
    "select",
    { "aria-label": label, change: () => onChange(select.value) },
    entries,
  );
  return { select, element: html("label", {}, label, select) };
}

function numberText(value, digits = 4) {
  if (value === null) return "none";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return Number(value.toPrecision(3)).toExponential();
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(digits)));
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// The least and the greatest of the finite numbers.
function extent(values) {
  const finite = values.filter(Number.isFinite);
  if (!finite.length) return [0, 0];
  return [finite.reduce((a, b) => Math.min(a, b)), finite.reduce((a, b) => Math.max(a, b))];
}

async function unpacked(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

const linesById = new Map();

function lineOf(id, number) {
  if (!linesById.has(id)) linesById.set(id, document.getElementById(id).textContent.split("\n"));
  return linesById.get(id)[number];
}
