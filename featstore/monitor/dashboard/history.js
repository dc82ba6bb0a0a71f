// The past: what each chart shows.

import { Chart } from "./chart.js";
import { $, SOURCES, percent, rankColor, size, speed } from "./common.js";

const STAGE_COLORS = ["#8492a6", "#6558d3", "#14a3c7", "#e8762c", "#6a9e2a", "#e0559b"];
const SHORTEST_SPAN_SECONDS = 10;

const charts = {
  host: new Chart($("#host-chart"), size),
  allocated: new Chart($("#cuda-chart"), size),
  disk: new Chart($("#disk-chart"), speed),
  row_shares: new Chart($("#hit-chart"), percent, { stacked: true }),
  wait_shares: new Chart($("#wait-chart"), percent, { stacked: true }),
};

/** Draws the last `seconds` of the run. The stacked charts show the rank `chosen`. */
export function drawCharts({ history, start_time }, seconds, chosen) {
  const ranks = Object.entries(history);
  const last = Math.max(0, ...ranks.map(([, points]) => points.at(-1)?.time_seconds ?? 0));
  const end = Math.max(last, SHORTEST_SPAN_SECONDS);
  const span = { origin: start_time, start: Math.max(end - seconds, 0), end };
  const lines = (value, peak) =>
    ranks.map(([rank, points]) => {
      return { label: `Rank ${rank}`, color: rankColor(rank), points, value, peak };
    });

  $("#cuda-chart").hidden = !ranks.some(([, points]) => points.at(-1)?.memory.allocated);
  for (const kind of ["host", "allocated"]) {
    const gauge = (field) => (point) => point.memory[kind]?.[field];
    charts[kind].draw(lines(gauge("current_bytes"), gauge("peak_bytes")), span);
  }
  charts.disk.draw(lines((point) => point.rates.disk_bytes_per_second), span);

  const stack = (field, isMeasured, lookOf) => {
    const points = (history[chosen] ?? []).filter(isMeasured);
    const names = new Set(points.flatMap((point) => Object.keys(point[field])));
    const bands = [...names].map((name, index) => {
      return { ...lookOf(name, index), points, value: (point) => point[field][name] ?? 0 };
    });
    charts[field].draw(bands.filter((band) => points.some(band.value)), span);
  };
  stack(
    "row_shares",
    (point) => Object.keys(point.row_shares).length,
    (source) => SOURCES[source],
  );
  stack(
    "wait_shares",
    (point) => point.rates.wait_share != null,
    (label, index) => ({ label, color: STAGE_COLORS[index % STAGE_COLORS.length] }),
  );
}
