import { drawChart, element, stack, styled, swatch } from "./chart.js";

const POLL_MS = 1000;
const HISTORY_SECONDS = 600;
const UNKNOWN = "–";
const TIERS = ["gpu", "cpu", "disk"];
const RANK_COLORS = ["#2f74e8", "#e0559b", "#14a3c7", "#e8762c", "#6a9e2a", "#9b6ad6", "#a9794b"];
const STAGE_COLORS = ["#8492a6", "#6558d3", "#14a3c7", "#e8762c", "#6a9e2a"];
const KINDS = {
  host: "Host, resident",
  proportional: "Host, proportional",
  pinned: "Pinned",
  gpu_tier: "GPU tier",
  cpu_tier: "CPU tier",
  disk_tier: "Disk tier",
  buffer: "Batches and scratch",
  allocated: "CUDA allocated",
  reserved: "CUDA reserved",
};
const STUCK = {
  stalled: (time) => `has made no progress for ${time}.`,
  unresponsive: (time) => `has stopped reporting; its last progress was ${time} ago.`,
  lost: (time) => `was killed or cut off; its last progress was ${time} ago.`,
};

const $ = (selector) => document.querySelector(selector);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const rankColor = (rank) => RANK_COLORS[rank % RANK_COLORS.length];
const tierColor = (tier) => `var(--${tier})`;
const tierName = (tier) => (tier === "disk" ? "Disk" : tier.toUpperCase());
const percent = (share) => `${100 * share}%`;
const digits = (value, places = 0) =>
  value == null
    ? UNKNOWN
    : value.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places });
const gb = (bytes) => (bytes == null ? UNKNOWN : digits(bytes / 1e9, 2));
const duration = (seconds) =>
  seconds < 120 ? `${digits(seconds)} s` : `${digits(seconds / 60)} min`;
const perSecond = (amount, traffic) => (traffic.seconds ? amount / traffic.seconds : null);
const waited = (traffic) => sum(Object.values(traffic.wait_seconds));
const isAlive = (worker) => !["lost", "exited"].includes(worker.status);
const isReporting = (worker) => isAlive(worker) && worker.status !== "unresponsive";

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]);
  return groups;
}

function addUp(records) {
  const total = {};
  for (const [key, value] of records.flatMap(Object.entries))
    total[key] = (total[key] ?? 0) + value;
  return total;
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
  for (const tier of TIERS.filter((tier) => rows[tier])) {
    const [share, background] = [rows[tier] / total, tierColor(tier)];
    bar.append(
      styled(element("i", ""), { background, left: percent(left), width: percent(share) }),
    );
    const text = `${tierName(tier)} ${digits(100 * share, 1)}%`;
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
    figure("Waiting for data", digits(current(perSecond(100 * waited(recent), recent))), "%"),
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

function workerCard(worker, _, workers) {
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
    hitBar(worker.total.rows_served),
  );
  return element("article", tone, title, statistics(worker), gauges);
}

function alerts(workers) {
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

function summary(workers) {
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

function featureRows(workers) {
  const owned = workers.flatMap(({ rank, features }) => features.map((one) => ({ rank, ...one })));
  return [...groupBy(owned, (feature) => feature.name)].map(([name, copies]) => {
    const total = (field) => addUp(copies.map((copy) => copy[field]));
    const [memory, budget, rows] = ["memory_bytes", "budget_bytes", "rows_served"].map(total);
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

/** For each second, the recent traffic of the ranks that were reporting then. */
function trafficBySecond(history) {
  const seconds = new Map();
  for (const [rank, points] of history) {
    for (const { time_seconds, recent } of points.filter((point) => point.recent.seconds > 0.5)) {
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

function drawCharts(history, end) {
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

  const diskRate = ({ recent }) => perSecond(recent.disk_read_bytes / 1e6, recent) ?? 0;
  const disk = [...history].map(([rank, all]) =>
    line(rank, all, diskRate, { label: `Rank ${rank}` }),
  );
  drawChart($("#disk-chart"), disk, span);

  const traffic = trafficBySecond(history).filter(([time]) => time <= end);
  const shares = (field, wholeOf) =>
    traffic.flatMap(([time, ranks]) => {
      const parts = addUp(ranks.map((rank) => rank[field]));
      const whole = wholeOf(parts, ranks);
      const entries = Object.entries(parts).map(([name, part]) => [name, (100 * part) / whole]);
      return whole ? [[time, Object.fromEntries(entries)]] : [];
    });
  const used = (rows) =>
    Object.entries(addUp(rows.map((row) => row[1]))).flatMap(([name, total]) =>
      total ? [name] : [],
    );

  const hits = shares("rows_served", (rows) => sum(Object.values(rows)));
  const tiers = stack(hits, used(hits), tierColor).map((band) => ({
    ...band,
    label: tierName(band.label),
  }));
  drawChart($("#hit-chart"), tiers, { ...span, ceiling: 100 });

  const waits = shares("wait_seconds", (_, ranks) => sum(ranks.map((rank) => rank.seconds)));
  const stages = used(waits);
  const stageColor = (stage) => STAGE_COLORS[stages.indexOf(stage) % STAGE_COLORS.length];
  drawChart($("#wait-chart"), stack(waits, stages, stageColor), span);
}

const history = new Map();
let time = -1;

function show({ workers, time_seconds, history: news }) {
  if (time_seconds < time) location.reload(); // Another run has taken this port.
  time = time_seconds;
  for (const [rank, points] of Object.entries(news)) {
    const all = [...(history.get(+rank) ?? []), ...points];
    history.set(
      +rank,
      all.filter((point) => point.time_seconds > time - HISTORY_SECONDS),
    );
  }
  const features = featureRows(workers);
  $("#summary").textContent = summary(workers);
  $("#alerts").replaceChildren(...alerts(workers));
  $("#workers").replaceChildren(...workers.map(workerCard));
  $("#features tbody").replaceChildren(...features);
  $("#features").hidden = !features.length;
  drawCharts(history, time);
}

async function poll() {
  const view = await fetch(`api/workers?since=${time}`, { signal: AbortSignal.timeout(5000) })
    .then((response) => response.json())
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("offline", !view);
  $("#connection").className = view ? "status live" : "status";
  $("#connection").textContent = view ? "live" : "the run has ended, or cannot be reached";
  if (view) show(view);
}

poll();
