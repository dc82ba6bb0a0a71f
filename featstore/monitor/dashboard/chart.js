// Line charts and stacked charts over time, in SVG.

import { element, styled, swatch } from "./common.js";

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const MARGIN = { left: 36, right: 4, top: 8, bottom: 20 };
const LONGEST_GAP_SECONDS = 3;
const MOST_LABELS = 8;

/**
 * Draw series of {label, color, points, dashed} into a figure, for the times from `start` to `end`.
 * A point is [time, value] on a line, and [time, top, bottom] in a band of a stack.
 */
export function drawChart(figure, series, { start, end, ceiling }) {
  const labelled = series.filter((one) => one.label).slice(0, MOST_LABELS);
  const labels = labelled.map((one) => element("span", "", swatch(one.color), one.label));
  const svg = shape("svg", { role: "img", "aria-label": figure.firstElementChild.textContent });
  figure.replaceChildren(figure.firstElementChild, element("div", "legend", ...labels), svg);

  const { width, height } = svg.getBoundingClientRect();
  const highest =
    ceiling ?? series.flatMap((one) => one.points).reduce((a, p) => Math.max(a, p[1]), 0);
  const step = roundStep((highest || 1) / 4);
  const lines = Math.ceil((highest || 1) / step);
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (time) => MARGIN.left + ((time - start) / (end - start)) * (right - MARGIN.left);
  const y = (value) => bottom - (value / (lines * step)) * (bottom - MARGIN.top);
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);

  for (let line = 0; line <= lines; line++) {
    const level = y(line * step);
    svg.append(shape("path", { class: "grid", d: `M${MARGIN.left},${level}H${right}` }));
    svg.append(label(MARGIN.left - 7, level + 4, "end", +(line * step).toPrecision(3)));
  }
  const tick = [5, 10, 15, 30, 60, 120, 300].find((s) => x(start + s) - x(start) >= 70) ?? 600;
  for (let ago = 0; end - ago >= start; ago += tick) {
    const text = ago ? (tick < 60 ? `−${ago} s` : `−${ago / 60} min`) : "now";
    svg.append(label(x(end - ago), height - 3, ago ? "middle" : "end", text));
  }

  const trace = (points, index) => points.map((p) => `${x(p[0])},${y(p[index])}`).join("L");
  for (const { color, points, dashed } of series) {
    for (const run of unbrokenRuns(points.filter(([time]) => time >= start))) {
      const band = run[0].length === 3;
      const d = `M${trace(run, 1)}` + (band ? `L${trace(run.reverse(), 2)}Z` : "");
      const path = shape("path", { d, class: band ? "area" : dashed ? "line dashed" : "line" });
      svg.append(styled(path, band ? { fill: color } : { stroke: color }));
    }
  }
}

/** Bands for `drawChart`, from rows of [time, {name: value}]. */
export function stack(rows, names, colorOf) {
  const floors = rows.map(() => 0);
  return names.map((name) => ({
    label: name,
    color: colorOf(name),
    points: rows.map(([time, values], row) => {
      const floor = floors[row];
      floors[row] += values[name] ?? 0;
      return [time, floors[row], floor];
    }),
  }));
}

function roundStep(atLeast) {
  const power = 10 ** Math.floor(Math.log10(atLeast));
  return [1, 2, 2.5, 5, 10].find((factor) => factor * power >= atLeast) * power;
}

// No line crosses a time when nothing was measured.
function unbrokenRuns(points) {
  const runs = [];
  points.forEach((point, index) => {
    if (!index || point[0] - points[index - 1][0] > LONGEST_GAP_SECONDS) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}
