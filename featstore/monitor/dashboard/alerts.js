// The sentences at the top of the page: what is wrong, and how the run ended.

import { dayAndClock, digits, duration, element, moment, plural, size, sum } from "./common.js";

const MOST_NAMED_RANKS = 8;

const alertLine = (tone, headline, ...details) =>
  element("p", `alert ${tone}`, element("b", "", headline), ...details);
const codeAt = (words, location) => (location ? [words, element("code", "", location), "."] : []);
const heldBytes = (workers) => sum(workers.map((worker) => worker.host_held_bytes));

function ranksAre(workers, one, many) {
  if (workers.length > MOST_NAMED_RANKS) return `${workers.length} ranks ${many}`;
  const names = workers.map((worker) => worker.rank).join(", ");
  return workers.length === 1 ? `Rank ${names} ${one}` : `Ranks ${names} ${many}`;
}

/** What tells a kill for memory from any other. The limit is shared by the ranks of a host. */
function lastMemory(worker, workers) {
  const { current_bytes, lifetime_peak_bytes, lifetime_peak_time, lifetime_peak_step } =
    worker.memory.host;
  const neighbours = workers.filter(
    (other) => other.host === worker.host && (other.end_time ?? Infinity) >= worker.heard_time,
  );
  const together =
    neighbours.length > 1
      ? `, where ${neighbours.length} ranks last held ${size(heldBytes(neighbours))} together`
      : "";
  return (
    ` It last held ${size(current_bytes)} of the ${size(worker.host_capacity_bytes)} limit on ` +
    `${worker.host}${together}. Its peak was ${size(lifetime_peak_bytes)}, at ` +
    `${moment(lifetime_peak_time)}, step ${digits(lifetime_peak_step)}.`
  );
}

/** The crash that came first leads, as the others are likely to follow from it. */
function endings(workers) {
  const having = (...statuses) => workers.filter((worker) => statuses.includes(worker.status));
  const crashed = having("lost", "failed").sort((a, b) => a.end_time - b.end_time);
  const lines = crashed.slice(0, MOST_NAMED_RANKS).map((worker, index) => {
    const { rank, end_time, steps, error, location } = worker;
    const when = `at ${moment(end_time)}, after step ${digits(steps)}`;
    if (worker.status === "lost") {
      const cause = " It was killed or cut off.";
      return alertLine("bad", `Rank ${rank} was lost ${when}.`, cause, lastMemory(worker, workers));
    }
    const headline = index ? `Rank ${rank} then failed ${when}.` : `Rank ${rank} failed ${when}.`;
    const raised = element("code", "error", error);
    return alertLine(index ? "" : "bad", headline, ...codeAt(" It was at ", location), raised);
  });
  // An exit code cannot be seen from inside a process, so `sys.exit(1)` may count as finishing.
  const early = having("finished").filter((worker) => worker.end_time < crashed[0]?.end_time);
  if (early.length) {
    const headline = `${ranksAre(early, "had", "had")} finished before that.`;
    const hint = " A rank that leaves early, by sys.exit or with fewer batches, brings the others down.";
    lines.push(alertLine("", headline, hint));
  }
  const terminated = having("terminated");
  if (terminated.length) {
    const headline = `${ranksAre(terminated, "was", "were")} terminated afterwards.`;
    lines.push(alertLine("", headline, " A launcher stops the other ranks when one dies."));
  }
  return lines;
}

function holdUps(workers) {
  const waiting = workers.filter((worker) => worker.status === "waiting");
  const heldUp = waiting.length ? ` ${ranksAre(waiting, "is", "are")} waiting.` : "";
  return workers.flatMap((worker) => {
    const { rank, status, idle_seconds, location, heard_time } = worker;
    if (status === "stalled") {
      const headline = `Rank ${rank} has made no progress for ${duration(idle_seconds)}.`;
      return [alertLine("bad", headline, ...codeAt(" It is at ", location), heldUp)];
    }
    if (status === "unresponsive") {
      const headline = `Rank ${rank} has not reported since ${moment(heard_time)}.`;
      return [alertLine("bad", headline, lastMemory(worker, workers), heldUp)];
    }
    return [];
  });
}

/** For a run whose end nobody saw, names the rank that was nearest to its host's limit. */
function unseenEnd({ workers, start_time, time_seconds }, source) {
  const fill = (worker) => worker.memory.host.current_bytes / worker.host_capacity_bytes;
  const [fullest] = workers.filter((w) => w.end_time == null).sort((a, b) => fill(b) - fill(a));
  if (source === "live" || !fullest) return [];
  const when = dayAndClock(start_time + time_seconds);
  const [headline, advice] =
    source === "report"
      ? [`The job was still running when this was saved, on ${when}.`, "If it has ended since, it"]
      : [`The server has not answered since ${when}.`, "The connection is down, or the job"];
  const details =
    ` ${advice} was killed as a whole. Rank ${fullest.rank} held the most memory, ` +
    `after step ${digits(fullest.steps)}.`;
  return [alertLine("bad", headline, details, lastMemory(fullest, workers))];
}

/** `source` is "live", "report" or "offline". */
export function alerts(run, source) {
  const unsaved = run.report_error && alertLine("bad", "The report cannot be saved. ", run.report_error);
  return [
    ...endings(run.workers),
    ...unseenEnd(run, source),
    ...holdUps(run.workers),
    ...(unsaved ? [unsaved] : []),
  ];
}

export function summary({ workers, start_time }) {
  const names = [...new Set(workers.map((worker) => worker.host))];
  const [fullest] = names
    .map((name) => workers.filter((worker) => worker.host === name && worker.end_time == null))
    .filter((own) => own.length)
    .map((own) => ({ ...own[0], used: heldBytes(own) }))
    .sort((a, b) => b.used / b.host_capacity_bytes - a.used / a.host_capacity_bytes);
  const held = fullest
    ? ` · ${size(fullest.used)} of ${size(fullest.host_capacity_bytes)} held on ${fullest.host}`
    : "";
  const job = `${plural(workers.length, "rank")} on ${plural(names.length, "host")}`;
  return `${job} · started ${dayAndClock(start_time)}${held}`;
}
