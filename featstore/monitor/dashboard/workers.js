// The present: a card for each rank, and the table of features. The figures come ready-made.

import {
  SOURCES,
  UNKNOWN,
  digits,
  duration,
  element,
  moment,
  percent,
  rankColor,
  size,
  speed,
  styled,
  swatch,
} from "./common.js";

const KINDS = {
  host: "Host, resident",
  proportional: "Host, proportional",
  pinned: "Pinned",
  gpu_tier: "GPU tier",
  cpu_tier: "CPU tier",
  buffer: "Batches and scratch",
  allocated: "CUDA allocated",
  reserved: "CUDA reserved",
};
const TONES = {
  running: "good",
  compiling: "busy",
  waiting: "warn",
  terminated: "warn",
  stalled: "bad",
  unresponsive: "bad",
  lost: "bad",
  failed: "bad",
};

/** Whether a rank's rates and current sizes still hold. */
export const isReporting = (worker, source) =>
  source === "live" && worker.end_time == null && worker.status !== "unresponsive";

const barPart = (className, background, left, width) =>
  styled(element("i", className), { background, left: `${100 * left}%`, width: `${100 * width}%` });

function sourceBar(shares) {
  const [bar, labels] = [element("div", "bar"), []];
  let left = 0;
  for (const [source, { label, color }] of Object.entries(SOURCES)) {
    if (!shares[source]) continue;
    bar.append(barPart("", color, left, shares[source]));
    labels.push(element("small", "", swatch(color), `${label} ${percent(shares[source])}`));
    left += shares[source];
  }
  return element("div", "hits wide", bar, ...labels);
}

function statistics(worker, reporting) {
  const figure = (name, value) => element("div", "", element("dt", "", name), element("dd", "", value));
  const steps = figure("Steps", digits(worker.steps));
  if (!reporting) {
    const ended = worker.end_time == null ? [] : [figure("Ended", moment(worker.end_time))];
    return element("dl", "ended", steps, figure("Last heard", moment(worker.heard_time)), ...ended);
  }
  const rates = worker.recent_rates;
  return element(
    "dl",
    "",
    steps,
    figure("Period", `last ${duration(rates.seconds)}`),
    figure("Batches/s", digits(rates.batches_per_second, 1)),
    figure("CPU", rates.cpu_percent == null ? UNKNOWN : `${digits(rates.cpu_percent)}%`),
    figure("Disk", speed(rates.disk_bytes_per_second)),
    figure("Waiting for data", percent(rates.wait_share)),
  );
}

// Bars share one scale across ranks, so that the rank that differs stands out.
function memoryRows(worker, workers, reporting) {
  const peaks = (kind) => workers.map((other) => other.memory[kind]?.lifetime_peak_bytes ?? 0);
  const scale = Math.max(...Object.keys(KINDS).flatMap(peaks));
  const color = rankColor(worker.rank);
  return Object.entries(KINDS).flatMap(([kind, label]) => {
    const gauge = worker.memory[kind];
    const highest = Math.max(...peaks(kind));
    if (!gauge || !highest) return [];
    const [now, peak] = [reporting ? gauge.current_bytes : null, gauge.lifetime_peak_bytes];
    const standsOut = peak === highest && highest > 1.1 * Math.min(...peaks(kind));
    const when = `${moment(gauge.lifetime_peak_time)}, step ${digits(gauge.lifetime_peak_step)}`;
    const fills = [barPart("peak", color, 0, peak / scale), barPart("", color, 0, now / scale)];
    return [
      element("span", "", label),
      element("div", "bar", ...fills),
      element("span", "number now", size(now)),
      element("span", standsOut ? "number highest" : "number", size(peak)),
      element("small", "when", peak ? when : ""),
    ];
  });
}

function gpuRow(gpu, reporting) {
  const busy = gpu.utilization_percent == null ? UNKNOWN : `${gpu.utilization_percent}%`;
  const memory =
    `${size(gpu.memory_used_bytes)} of ${size(gpu.memory_total_bytes)} used, ` +
    `${size(gpu.process_memory_bytes)} by this rank`;
  const name = element("span", "gpu", gpu.name ?? "GPU");
  name.title = gpu.uuid;
  return [name, element("span", "wide", reporting ? `${busy} busy · ${memory}` : `last seen: ${memory}`)];
}

function statusPill(worker, source) {
  // With no word from the server, a rank that was running may be doing anything by now.
  if (source !== "live" && worker.end_time == null)
    return element("span", "status", `was ${worker.status}`);
  return element("span", `status ${TONES[worker.status] ?? ""}`, worker.status);
}

export function workerCard(worker, workers, source) {
  const reporting = isReporting(worker, source);
  const compiler = worker.status === "compiling" ? ` · in ${worker.compiling}` : "";
  const title = element(
    "div",
    "title",
    element("h2", "", swatch(rankColor(worker.rank)), `Rank ${worker.rank}`),
    element("small", "", `${worker.host} · pid ${worker.pid}${compiler}`),
    statusPill(worker, source),
  );
  const rates = reporting ? worker.recent_rates : worker.total_rates;
  const period = reporting ? `last ${duration(rates.seconds)}` : "whole run";
  const gauges = element(
    "div",
    "gauges",
    element("small", "", "Memory"),
    element("span", ""),
    element("small", "number", "now"),
    element("small", "number", "peak"),
    element("small", "when", "of the run, seen at"),
    ...memoryRows(worker, workers, reporting),
    ...worker.gpus.flatMap((gpu) => gpuRow(gpu, reporting)),
    element("span", "", `Rows, ${period}`),
    sourceBar(rates.row_shares),
  );
  const className = TONES[worker.status] === "bad" ? "bad" : "";
  return element("article", className, title, statistics(worker, reporting), gauges);
}

export function featureRow({ label, memory_bytes, budget_bytes, row_shares }, reporting) {
  const usage = (tier) => {
    const [held, budget] = [memory_bytes[tier], budget_bytes[tier]];
    if (!reporting) return [budget ? element("small", "", `budget ${size(budget)}`) : UNKNOWN];
    if (!budget) return [held ? size(held) : UNKNOWN];
    return [size(held), element("small", "", ` of ${size(budget)}`)];
  };
  const cells = [[label], usage("gpu"), usage("cpu"), [sourceBar(row_shares)]];
  return element("tr", "", ...cells.map((cell) => element("td", "", ...cell)));
}
