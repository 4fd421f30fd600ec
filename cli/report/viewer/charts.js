// Curves by step, histograms and bars.

const PLOT = { width: 300, height: 150, left: 42, right: 290, top: 8, bottom: 130 };
const LINE_COLOURS = 6;

function scale([least, most], start, end) {
  const width = most - least;
  return (value) => (width ? start + ((value - least) / width) * (end - start) : (start + end) / 2);
}

function ticks([least, most], count) {
  if (least === most) return [least];
  const rough = (most - least) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  const first = Math.ceil(least / step);
  const length = Math.min(count + 1, Math.floor(most / step) - first + 1);
  return Array.from({ length }, (_, at) => (first + at) * step);
}

function plot(label, ...children) {
  return svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": label },
    children,
  );
}

function figure(title, subtitle, ...children) {
  return html("figure", {}, html("figcaption", {}, html("b", {}, title), subtitle), children);
}

function gridLines(values, y) {
  return values.map((value) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 5, y: y(value) + 3, "text-anchor": "end" }, numberText(value, 6)),
  ]);
}

function bottomLabel(x, text, anchor = "middle") {
  return svg("text", { x, y: PLOT.bottom + 14, "text-anchor": anchor }, text);
}

function lineNames(section) {
  return [...new Set(section.cells.map((cell) => cell.line))];
}

function lineClass(names, name) {
  return `line-${names.indexOf(name) % LINE_COLOURS}`;
}

function legend(section) {
  const names = lineNames(section);
  if (names.length < 2) return null;
  const entries = names
    .slice(0, 24)
    .map((name) => html("span", { class: lineClass(names, name) }, name));
  return html(
    "p",
    { class: "legend" },
    entries,
    names.length > 24 && `and ${names.length - 24} more`,
  );
}

function cellText(section, cell) {
  return [section.step && `${section.step} ${cell.step}`, cell.line].filter(Boolean).join(", ");
}

// Each has the band of its spread, within what the values can be.
function pointsOf(section, curve) {
  const [least, most] = curve.range ?? [];
  const points = section.cells.map((cell, at) => {
    const value = curve.values[at] ?? null;
    const spread = curve.spread?.[at] ?? 0;
    const low = Math.max(value - spread, least ?? -Infinity);
    return { at, cell, value, low, high: Math.min(value + spread, most ?? Infinity) };
  });
  return points.filter((point) => point.value !== null && point.cell.x !== null);
}

function stepLabels(section, x, domain) {
  const cells = section.cells.filter((cell) => cell.x !== null);
  if (cells.every((cell) => Number(cell.step) === cell.x)) {
    const areWhole = cells.every((cell) => Number.isInteger(cell.x));
    const values = ticks(domain, 5).filter((value) => !areWhole || Number.isInteger(value));
    return values.map((value) => bottomLabel(x(value), numberText(value)));
  }
  const text = (place) => cells.find((cell) => cell.x === place).step.slice(0, 20);
  return [
    bottomLabel(PLOT.left, text(domain[0]), "start"),
    bottomLabel(PLOT.right, text(domain[1]), "end"),
  ];
}

function drawnLines(section, points, x, y) {
  const names = lineNames(section);
  const path = (some, key) => some.map((point) => `${x(point.cell.x)},${y(point[key])}`).join(" ");
  return [...new Set(points.map((point) => point.cell.line))].map((name) => {
    const own = points.filter((point) => point.cell.line === name);
    const dots = own.length > 40 ? [] : own;
    return svg(
      "g",
      { class: lineClass(names, name) },
      svg("polygon", { points: `${path(own, "low")} ${path([...own].reverse(), "high")}` }),
      svg("polyline", { points: path(own, "value") }),
      dots.map((point) => svg("circle", { cx: x(point.cell.x), cy: y(point.value), r: 2 })),
    );
  });
}

// A click calls `onChoose` with the nearest cell. The result's `mark` shows the chosen one.
function curveChart(section, curve, onChoose) {
  const points = pointsOf(section, curve);
  const steps = extent(section.cells.map((cell) => cell.x));
  const bounds = curve.spread ? [] : (curve.range ?? []);
  const heights = extent([...bounds, ...points.flatMap((point) => [point.low, point.high])]);
  if (heights[0] === 0 && heights[1] === 0) heights[1] = 1;
  const x = scale(steps, PLOT.left + 4, PLOT.right - 4);
  const y = scale(heights, PLOT.bottom, PLOT.top);
  const marker = svg("line", {
    class: "marker",
    y1: PLOT.top,
    y2: PLOT.bottom,
    visibility: "hidden",
  });
  const lines = drawnLines(section, points, x, y);
  const chart = plot(
    curve.title,
    gridLines(ticks(heights, 4), y),
    stepLabels(section, x, steps),
    marker,
    lines,
  );
  const reading = html("output");

  function nearest(event) {
    const place = new DOMPoint(event.clientX, event.clientY).matrixTransform(
      chart.getScreenCTM().inverse(),
    );
    const distance = (point) =>
      1000 * Math.abs(x(point.cell.x) - place.x) + Math.abs(y(point.value) - place.y);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  }

  function read(point) {
    reading.textContent = point
      ? `${numberText(point.value)} at ${cellText(section, point.cell)}`
      : "";
  }

  let marked;
  function mark(at) {
    marked = points.find((point) => point.at === at);
    const place = marked ? x(marked.cell.x) : 0;
    filled(marker, { x1: place, x2: place, visibility: marked ? "visible" : "hidden" }, []);
    read(marked);
  }

  if (points.length) {
    const listeners = {
      click: (event) => onChoose(nearest(event).at),
      pointermove: (event) => read(nearest(event)),
      pointerleave: () => read(marked),
    };
    filled(chart, { class: "curve", ...listeners }, []);
  }
  const subtitle = html("small", { title: curve.subtitle }, curve.subtitle ?? "mean");
  return { element: figure(curve.title, subtitle, chart, reading), mark };
}

function histogram({ title, counts, range, mean }) {
  const heights = [0, extent(counts)[1]];
  const y = scale(heights, PLOT.bottom, PLOT.top);
  const width = (PLOT.right - PLOT.left) / counts.length;
  const bars = counts.map((count, at) => {
    const height = count && Math.max(1, PLOT.bottom - y(count));
    const shape = { x: PLOT.left + at * width, y: PLOT.bottom - height, width: width - 1, height };
    return svg("rect", shape, svg("title", {}, counted(count, "sample")));
  });
  const ends = [
    bottomLabel(PLOT.left, numberText(range[0]), "start"),
    bottomLabel(PLOT.right, numberText(range[1]), "end"),
  ];
  const chart = plot(title, gridLines(ticks(heights, 3).filter(Number.isInteger), y), bars, ends);
  return figure(title, html("small", {}, `mean ${numberText(mean)}`), chart);
}

function barList({ title, bars, others }) {
  const rows = bars.map(([text, count]) => {
    const bar = html("div");
    bar.style.width = `${(100 * count) / bars[0][1]}%`;
    return [html("span", { title: text }, text), bar, html("span", {}, count.toLocaleString("en"))];
  });
  const subtitle = html("small", {}, others ? `and ${counted(others, "other value")}` : "samples");
  return figure(title, subtitle, html("div", { class: "bars" }, rows));
}

function distributionChart(distribution) {
  return distribution.bars ? barList(distribution) : histogram(distribution);
}
