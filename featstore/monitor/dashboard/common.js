// Elements, colours and numbers. Strings only ever become text nodes, so no name can be markup.

export const UNKNOWN = "–";
const RANK_COLORS = ["#2f74e8", "#e0559b", "#14a3c7", "#e8762c", "#6a9e2a", "#9b6ad6", "#a9794b"];

export const SOURCES = {
  gpu: { label: "GPU", color: "var(--gpu)" },
  cpu: { label: "CPU", color: "var(--cpu)" },
  read_ahead: { label: "Read ahead", color: "var(--ahead)" },
  disk: { label: "Disk", color: "var(--disk)" },
};

export const $ = (selector) => document.querySelector(selector);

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
export const rankColor = (rank) => RANK_COLORS[rank % RANK_COLORS.length];

/** Gives `parent` these children by changing only what differs, which keeps the user's selection. */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old instanceof Text) updateText(old, child.data);
    else if (!old.isEqualNode(child)) {
      for (const name of new Set([...old.getAttributeNames(), ...child.getAttributeNames()])) {
        // The page's security policy forbids setting a style as an attribute.
        if (name === "style") old.style.cssText = child.style.cssText;
        else if (child.hasAttribute(name)) old.setAttribute(name, child.getAttribute(name));
        else old.removeAttribute(name);
      }
      update(old, [...child.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function updateText(node, text) {
  const old = node.data;
  if (old === text) return;
  const shorter = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < shorter && old[head] === text[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const digits = (value, places = 0) =>
  value == null
    ? UNKNOWN
    : value.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places });
export const percent = (share) => (share == null ? UNKNOWN : `${digits(100 * share)}%`);

/** Bytes to three digits, in the decimal unit that fits. */
export function size(bytes) {
  if (bytes == null) return UNKNOWN;
  const rounded = +Math.round(bytes).toPrecision(3);
  const power = Math.min(Math.floor(Math.log10(rounded || 1) / 3), 4);
  return `${rounded / 1000 ** power} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
export const speed = (bytes) => (bytes == null ? UNKNOWN : `${size(bytes)}/s`);

export function duration(seconds) {
  if (seconds < 120) return `${digits(seconds)} s`;
  return seconds < 7200 ? `${digits(seconds / 60)} min` : `${digits(seconds / 3600, 1)} h`;
}

const dateOf = (time) => new Date(1000 * time);
export const day = (time) => dateOf(time).toLocaleDateString("en", { month: "short", day: "numeric" });
export const clock = (time) => dateOf(time).toLocaleTimeString("en-GB");
export const dayAndClock = (time) => `${day(time)}, ${clock(time)}`;
/** The time of day, with the date unless that is today. */
export const moment = (time) => (day(time) === day(Date.now() / 1000) ? clock : dayAndClock)(time);
