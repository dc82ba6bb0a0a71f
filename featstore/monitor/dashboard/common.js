// Elements, colours and numbers. Strings only ever become text nodes, so no name can be markup.

export const UNKNOWN = "–";
const RANK_COLORS = ["#2f74e8", "#e0559b", "#14a3c7", "#e8762c", "#6a9e2a", "#9b6ad6", "#a9794b"];

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

export const swatch = (background) => styled(element("i", "swatch"), { background });

export const $ = (selector) => document.querySelector(selector);
export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const rankColor = (rank) => RANK_COLORS[rank % RANK_COLORS.length];
export const digits = (value, places = 0) =>
  value == null
    ? UNKNOWN
    : value.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places });
export const gb = (bytes) => (bytes == null ? UNKNOWN : digits(bytes / 1e9, 2));
export const duration = (seconds) =>
  seconds < 120 ? `${digits(seconds)} s` : `${digits(seconds / 60)} min`;
export const perSecond = (amount, traffic) => (traffic.seconds ? amount / traffic.seconds : null);

export function addUp(records) {
  const total = {};
  for (const [key, value] of records.flatMap(Object.entries))
    total[key] = (total[key] ?? 0) + value;
  return total;
}

export const SOURCE_COLORS = {
  GPU: "var(--gpu)",
  CPU: "var(--cpu)",
  "Read ahead": "var(--ahead)",
  Disk: "var(--disk)",
};

/** Rows by where they came from. Those read ahead are hits in the CPU tier, shown apart. */
export function rowsBySource({ rows_served: { gpu = 0, cpu = 0, disk = 0 }, rows_read_ahead }) {
  const ahead = Math.min(rows_read_ahead, cpu);
  return { GPU: gpu, CPU: cpu - ahead, "Read ahead": ahead, Disk: disk };
}

export const waited = (traffic) => sum(Object.values(traffic.wait_seconds));
// A wait is booked when it ends, so one that began before a span can exceed it.
export const spanOfWaits = (traffic) => Math.max(traffic.seconds, waited(traffic));
