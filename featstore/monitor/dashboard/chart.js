// Line charts and stacked charts over time, in SVG, with their values under the pointer.

import { clock, day, digits, element, moment, styled, swatch, update } from "./common.js";

const MARGIN = { left: 62, right: 6, top: 8, bottom: 20 };
const LONGEST_GAP_SECONDS = 3;
const MOST_LABELS = 8;
const TICK_SECONDS = [5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 43200];
const DAY_SECONDS = 86400;
const HOVER_PIXELS = 24;
const SPIKE_PIXELS = 5;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export class Chart {
  /** `format` writes a value with its unit. A stacked chart shows shares, from 0 to 100%. */
  constructor(figure, format, { stacked = false } = {}) {
    Object.assign(this, { format, stacked, pointer: null });
    this.legend = element("div", "legend");
    this.svg = shape("svg", { role: "img", "aria-label": figure.textContent.trim() });
    this.hover = element("div", "hover");
    figure.append(this.legend, element("div", "plot", this.svg, this.hover));
    const point = (offset) => {
      this.pointer = offset;
      this.drawHover();
    };
    this.svg.onpointermove = (event) => point(event.clientX - this.svg.getBoundingClientRect().x);
    this.svg.onpointerleave = () => point(null);
  }

  /**
   * Draws series of {label, color, points, value, peak}, where `value` and the optional `peak` are
   * functions of a point of the history. `start` and `end` count seconds from the time `origin`.
   */
  draw(series, { origin, start, end }) {
    const { width, height } = this.svg.getBoundingClientRect();
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const shown = (one) => one.points.filter((p) => p.time_seconds >= start && one.value(p) != null);
    this.series = series.map((one) => ({ ...one, points: shown(one) }));
    const highest = this.stacked ? 1 : Math.max(1000, ...this.series.map(highestOf));
    const step = roundStep(highest / 4);
    const lines = Math.ceil(highest / step);
    const x = (seconds) => MARGIN.left + ((seconds - start) / (end - start)) * (right - MARGIN.left);
    const y = (value) => bottom - (value / (lines * step)) * (bottom - MARGIN.top);
    Object.assign(this, { x, origin, width });

    const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
    const parts = [];
    for (let line = 0; line <= lines; line++) {
      const level = y(line * step);
      parts.push(shape("path", { class: "grid", d: `M${MARGIN.left},${level}H${right}` }));
      parts.push(label(MARGIN.left - 7, level + 4, "end", this.format(line * step)));
    }
    for (const [time, text] of timeTicks(origin + start, origin + end, (right - MARGIN.left) / 80))
      if (x(time - origin) < right - 20)
        parts.push(label(x(time - origin), height - 3, "middle", text));

    const trace = (points, valueOf) =>
      points.map((point) => `${x(point.time_seconds)},${y(valueOf(point))}`).join("L");
    const path = (className, d, style) => styled(shape("path", { class: className, d }), style);
    let floor = () => 0;
    for (const { color, points, value, peak } of this.series) {
      const below = floor;
      const top = (point) => below(point) + value(point);
      for (const run of unbrokenRuns(points)) {
        if (this.stacked) {
          const outline = `M${trace(run, top)}L${trace(run.reverse(), below)}Z`;
          parts.push(path("area", outline, { fill: color }));
        } else {
          if (peak) parts.push(path("line dashed", `M${trace(run, peak)}`, { stroke: color }));
          parts.push(path("line", `M${trace(run, value)}h0`, { stroke: color }));
        }
      }
      floor = top;
    }
    update(this.svg, parts);
    const key = ({ color, label }) => element("span", "", swatch(color), label);
    update(this.legend, series.slice(0, MOST_LABELS).map(key));
    this.drawHover();
  }

  drawHover() {
    const distance = (point) => Math.abs(this.x(point.time_seconds) - this.pointer);
    const nearest = (points) => points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    // In a long run, several points share a pixel. The highest is the one that the eye picks out.
    const pointed = ({ points, value }) => {
      const close = points.filter((point) => distance(point) <= SPIKE_PIXELS);
      return close.reduce((a, b) => (value(b) > value(a) ? b : a), nearest(points));
    };
    const found = (this.pointer == null ? [] : (this.series ?? []))
      .filter((one) => one.points.length)
      .map((one) => ({ ...one, point: this.stacked ? nearest(one.points) : pointed(one) }))
      .filter(({ point }) => distance(point) < HOVER_PIXELS);
    if (!found.length) return update(this.hover, []);

    if (found.length > MOST_LABELS) found.sort((a, b) => b.value(b.point) - a.value(a.point));
    const rows = found.slice(0, MOST_LABELS).map(({ label, color, point, value, peak }) => {
      const notes = [
        ...(this.stacked ? [] : [stepsOf(point)]),
        ...(peak ? [`peak so far ${this.format(peak(point))}`] : []),
      ];
      const figure = element("b", "", this.format(value(point)));
      const note = element("small", "", notes.join(", "));
      return element("div", "", swatch(color), `${label} `, figure, " ", note);
    });
    const point = nearest(found.map((one) => one.point));
    const [first, last] = [point.first_seconds, point.time_seconds].map((s) => this.origin + s);
    const when = point.records > 1 ? `${moment(first)} to ${clock(last)}` : moment(last);
    const heading = element("small", "", this.stacked ? `${when}, ${stepsOf(point)}` : when);
    const at = this.x(point.time_seconds);
    const side = at < this.width / 2 ? { left: `${at + 10}px` } : { right: `${this.width - at + 10}px` };
    update(this.hover, [
      styled(element("i", "cursor"), { left: `${at}px` }),
      styled(element("div", "tooltip", heading, ...rows), side),
    ]);
  }
}

const highestOf = ({ points, value, peak }) => Math.max(...points.map(peak ?? value));
const stepsOf = ({ first_step, steps }) =>
  first_step === steps ? `step ${digits(steps)}` : `steps ${digits(first_step)}–${digits(steps)}`;

function roundStep(atLeast) {
  const power = 10 ** Math.floor(Math.log10(atLeast));
  return [1, 2, 2.5, 5, 10].find((factor) => factor * power >= atLeast) * power;
}

/** At most `count` round local times between `first` and `last`, each with its label. */
function* timeTicks(first, last, count) {
  const least = (last - first) / Math.max(count, 1);
  const tick =
    TICK_SECONDS.find((seconds) => seconds >= least) ?? DAY_SECONDS * Math.ceil(least / DAY_SECONDS);
  const zone = 60 * new Date(1000 * first).getTimezoneOffset();
  for (let time = Math.ceil((first - zone) / tick) * tick + zone; time <= last; time += tick) {
    const isMidnight = (time - zone) % DAY_SECONDS === 0;
    yield [time, isMidnight ? day(time) : clock(time).slice(0, tick < 60 ? 8 : 5)];
  }
}

// No line crosses a time when nothing was measured.
function unbrokenRuns(points) {
  const runs = [];
  points.forEach((point, index) => {
    const gap = index ? point.first_seconds - points[index - 1].time_seconds : Infinity;
    if (gap > LONGEST_GAP_SECONDS) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}
