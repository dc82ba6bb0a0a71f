// The past: what each chart shows.

import { drawChart, stack } from "./chart.js";
import {
  $,
  SOURCE_COLORS,
  addUp,
  perSecond,
  rankColor,
  rowsBySource,
  spanOfWaits,
  sum,
} from "./common.js";

const STAGE_COLORS = ["#8492a6", "#6558d3", "#14a3c7", "#e8762c", "#6a9e2a"];

// A rank's first record covers too little time to give a rate.
const withRates = (points) => points.filter((point) => point.recent.seconds > 0.5);

/** For each second, the recent traffic of the ranks that were reporting then. */
function trafficBySecond(history) {
  const seconds = new Map();
  for (const [rank, points] of history) {
    for (const { time_seconds, recent } of withRates(points)) {
      // Ranks report at different moments, so a point also stands in for the second after it.
      for (const second of [Math.floor(time_seconds), Math.floor(time_seconds) + 1]) {
        seconds.set(second, (seconds.get(second) ?? new Map()).set(rank, recent));
      }
    }
  }
  return [...seconds]
    .map(([time, ranks]) => [time, [...ranks.values()]])
    .sort((a, b) => a[0] - b[0]);
}

export function drawCharts(history, end) {
  const first = Math.min(
    end,
    ...[...history.values()].map((points) => points[0]?.time_seconds ?? end),
  );
  const span = { start: Math.min(first, end - 20), end };
  const line = (rank, points, valueOf, style) => ({
    color: rankColor(rank),
    points: points.map((point) => [point.time_seconds, valueOf(point)]),
    ...style,
  });

  const memory = (kind) =>
    [...history].flatMap(([rank, all]) => {
      const points = all.filter((point) => point.memory[kind]);
      return [
        line(rank, points, (p) => p.memory[kind].peak_bytes / 1e9, { dashed: true }),
        line(rank, points, (p) => p.memory[kind].current_bytes / 1e9, { label: `Rank ${rank}` }),
      ];
    });
  const cuda = memory("allocated");
  $("#cuda-chart").hidden = !cuda.some((series) => series.points.length);
  drawChart($("#host-chart"), memory("host"), span);
  drawChart($("#cuda-chart"), cuda, span);

  const diskRate = ({ recent }) => perSecond(recent.disk_read_bytes / 1e6, recent);
  const disk = [...history].map(([rank, all]) =>
    line(rank, withRates(all), diskRate, { label: `Rank ${rank}` }),
  );
  drawChart($("#disk-chart"), disk, span);

  const traffic = trafficBySecond(history).filter(([time]) => time <= end);
  const shares = (partsOf, wholeOf) =>
    traffic.flatMap(([time, ranks]) => {
      const parts = addUp(ranks.map(partsOf));
      const whole = wholeOf(parts, ranks);
      const entries = Object.entries(parts).map(([name, part]) => [name, (100 * part) / whole]);
      return whole ? [[time, Object.fromEntries(entries)]] : [];
    });
  const used = (rows) =>
    Object.entries(addUp(rows.map((row) => row[1]))).flatMap(([name, total]) =>
      total ? [name] : [],
    );

  const hits = shares(rowsBySource, (rows) => sum(Object.values(rows)));
  const sources = stack(hits, used(hits), (source) => SOURCE_COLORS[source]);
  drawChart($("#hit-chart"), sources, { ...span, ceiling: 100 });

  const waits = shares(
    (rank) => rank.wait_seconds,
    (_, ranks) => sum(ranks.map(spanOfWaits)),
  );
  const stages = used(waits);
  const stageColor = (stage) => STAGE_COLORS[stages.indexOf(stage) % STAGE_COLORS.length];
  drawChart($("#wait-chart"), stack(waits, stages, stageColor), span);
}
