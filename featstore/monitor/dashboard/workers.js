// The present: a card for each rank, alerts, and the table of features.

import {
  SOURCE_COLORS,
  UNKNOWN,
  addUp,
  digits,
  duration,
  element,
  gb,
  perSecond,
  rankColor,
  rowsBySource,
  spanOfWaits,
  styled,
  sum,
  swatch,
  waited,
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
const STUCK = {
  stalled: (time) => `has made no progress for ${time}.`,
  unresponsive: (time) => `has stopped reporting; its last progress was ${time} ago.`,
  lost: (time) => `was killed or cut off; its last progress was ${time} ago.`,
};

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${100 * share}%`;
const isAlive = (worker) => !["lost", "exited"].includes(worker.status);
const isReporting = (worker) => isAlive(worker) && worker.status !== "unresponsive";

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]);
  return groups;
}

function gaugeBar(current, peak, scale, background) {
  const fill = (className, size) =>
    styled(element("i", className), { background, width: percent(size / scale) });
  return element("div", "bar", fill("peak", peak), fill("", current));
}

function hitBar(rows) {
  const total = sum(Object.values(rows));
  const [bar, labels] = [element("div", "bar"), []];
  let left = 0;
  for (const source of Object.keys(rows).filter((source) => rows[source])) {
    const [share, background] = [rows[source] / total, SOURCE_COLORS[source]];
    bar.append(
      styled(element("i", ""), { background, left: percent(left), width: percent(share) }),
    );
    const text = `${source} ${digits(100 * share, 1)}%`;
    labels.push(element("small", "", swatch(background), text));
    left += share;
  }
  return element("div", "hits wide", bar, ...labels);
}

function statistics(worker) {
  const { recent } = worker;
  const current = (value) => (isReporting(worker) ? value : null);
  const figure = (name, value, unit = "") =>
    element(
      "div",
      "",
      element("dt", "", name),
      element("dd", "", value, element("small", "", unit)),
    );
  return element(
    "dl",
    "",
    figure("Steps", digits(worker.steps)),
    figure("Batches", digits(current(perSecond(recent.batches, recent)), 1), "/s"),
    figure("CPU", digits(current(worker.cpu_percent)), "%"),
    figure("Disk", digits(current(perSecond(recent.disk_read_bytes / 1e6, recent))), "MB/s"),
    figure("Waiting for data", digits(current((100 * waited(recent)) / spanOfWaits(recent))), "%"),
  );
}

// Bars share one scale across ranks, so that the rank that differs stands out.
function memoryRows(worker, workers) {
  const peaks = (kind) => workers.map((other) => other.memory[kind]?.peak_bytes ?? 0);
  const scale = Math.max(...Object.keys(KINDS).flatMap(peaks));
  return Object.entries(KINDS).flatMap(([kind, label]) => {
    const gauge = worker.memory[kind];
    const highest = Math.max(...peaks(kind));
    if (!gauge || !highest) return [];
    const standsOut = gauge.peak_bytes === highest && highest > 1.1 * Math.min(...peaks(kind));
    return [
      element("span", "", label),
      gaugeBar(gauge.current_bytes, gauge.peak_bytes, scale, rankColor(worker.rank)),
      element("span", "number", gb(gauge.current_bytes)),
      element("span", standsOut ? "number highest" : "number", gb(gauge.peak_bytes)),
    ];
  });
}

function gpuRow(gpu) {
  const text =
    `${digits(gpu.utilization_percent)}% busy · ${gb(gpu.memory_used_bytes)} of ` +
    `${gb(gpu.memory_total_bytes)} GB used, ${gb(gpu.process_memory_bytes)} by this rank`;
  const name = element("span", "gpu", gpu.name ?? "GPU");
  name.title = gpu.uuid;
  return [name, element("span", "wide", text)];
}

export function workerCard(worker, _, workers) {
  const tone = worker.status in STUCK ? "stuck" : worker.status;
  const title = element(
    "div",
    "title",
    element("h2", "", swatch(rankColor(worker.rank)), `Rank ${worker.rank}`),
    element("small", "", `${worker.host} · pid ${worker.pid}`),
    element("span", `status ${tone}`, worker.status),
  );
  const gauges = element(
    "div",
    "gauges",
    element("small", "", "Memory, GB"),
    element("span", ""),
    element("small", "number", "now"),
    element("small", "number", "peak"),
    ...memoryRows(worker, workers),
    ...worker.gpus.flatMap(gpuRow),
    element("span", "", "Rows served from"),
    hitBar(rowsBySource(worker.total)),
  );
  return element("article", tone, title, statistics(worker), gauges);
}

export function alerts(workers) {
  const waiting = workers.filter((worker) => worker.status === "waiting");
  const heldUp =
    waiting.length === 1 ? `Rank ${waiting[0].rank} is` : `${waiting.length} ranks are`;
  return workers
    .filter((worker) => worker.status in STUCK)
    .map(({ rank, status, idle_seconds, location }) =>
      element(
        "p",
        "alert",
        element("b", "", `Rank ${rank} ${STUCK[status](duration(idle_seconds))}`),
        ...(status === "stalled" && location
          ? [" It is at ", element("code", "", location), "."]
          : []),
        waiting.length ? ` ${heldUp} waiting.` : "",
      ),
    );
}

export function summary(workers) {
  const hosts = [...groupBy(workers.filter(isAlive), (worker) => worker.host)].map(
    ([name, own]) => ({
      name,
      used: sum(own.map((worker) => worker.memory.proportional.current_bytes)),
      capacity: own[0].host_capacity_bytes,
    }),
  );
  if (!hosts.length) return "";
  const [fullest] = hosts.sort((a, b) => b.used / b.capacity - a.used / a.capacity);
  return (
    `${plural(workers.length, "rank")} on ${plural(hosts.length, "host")} · ${gb(fullest.used)} ` +
    `of ${gb(fullest.capacity)} GB held on ${fullest.name}, shared pages counted once`
  );
}

export function featureRows(workers) {
  const owned = workers.flatMap(({ rank, features }) => features.map((one) => ({ rank, ...one })));
  return [...groupBy(owned, (feature) => feature.name)].map(([name, copies]) => {
    const total = (field) => addUp(copies.map((copy) => copy[field]));
    const [memory, budget] = ["memory_bytes", "budget_bytes"].map(total);
    const rows = addUp(copies.map(rowsBySource));
    const usage = (tier) =>
      budget[tier] || memory[tier]
        ? [
            gb(memory[tier]),
            element("small", "", budget[tier] ? ` of ${gb(budget[tier])} GB` : " GB"),
          ]
        : [UNKNOWN];
    const ranks = new Set(copies.map((copy) => copy.rank)).size;
    const served = digits(sum(Object.values(rows)));
    const cells = [[name], [ranks], usage("gpu"), usage("cpu"), [served], [hitBar(rows)]];
    return element("tr", "", ...cells.map((cell) => element("td", "", ...cell)));
  });
}
