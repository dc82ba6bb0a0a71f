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
export const tierColor = (tier) => `var(--${tier})`;
export const tierName = (tier) => (tier === "disk" ? "Disk" : tier.toUpperCase());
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
