// Shows the run that is saved in the document, or else polls the server and redraws.

import { alerts, summary } from "./alerts.js";
import { $, element, update } from "./common.js";
import { drawCharts } from "./history.js";
import { featureRow, isReporting, workerCard } from "./workers.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
// Beyond this many points for a rank, the page fetches the history anew, as the server merged it.
const MOST_POINTS = 700;

let run = JSON.parse($("#run").textContent);
let source = run ? "report" : "offline";

function connectionPill() {
  const workers = run?.workers ?? [];
  if (source === "offline" && !workers.length) return ["bad", "server gone"];
  const ended = workers.length && workers.every((worker) => worker.end_time != null);
  const clean = workers.every((worker) => worker.status === "finished");
  const outcome = ended ? (clean ? "run finished" : "run crashed") : null;
  const origin = { live: outcome ? null : "live", report: "saved report", offline: "server gone" };
  const tone = clean ? "" : ended || source === "offline" ? "bad" : "";
  const text = [outcome, origin[source]].filter(Boolean).join(" · ");
  return [text === "live" ? "good" : tone, text];
}

function draw() {
  const [tone, text] = connectionPill();
  $("#connection").className = `status ${tone}`;
  update($("#connection"), [new Text(text)]);
  if (!run) return;
  const { workers } = run;
  update($("#summary"), [new Text(summary(run))]);
  update($("#alerts"), alerts(run, source));
  update($("#workers"), workers.map((worker) => workerCard(worker, workers, source)));
  update($("#rank"), workers.map(({ rank }) => element("option", "", `rank ${rank}`)));

  const chosen = workers[$("#rank").selectedIndex];
  const features = chosen?.features ?? [];
  update($("#features tbody"), features.map((one) => featureRow(one, isReporting(chosen, source))));
  $("#features").hidden = !features.length;
  drawCharts(run, +$("#period").value, chosen?.rank);
}

async function fetchRun(since) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  return (await fetch(`api/workers?since=${since}`, { signal })).json();
}

async function fetchNews() {
  if (!run || Object.values(run.history).some((points) => points.length > MOST_POINTS))
    return fetchRun(-1);
  const news = await fetchRun(run.time_seconds);
  // Another run may have taken this port, or the page has slept while points were merged.
  if (news.start_time !== run.start_time || news.time_seconds > run.time_seconds + 100)
    return fetchRun(-1);
  for (const [rank, points] of Object.entries(run.history)) news.history[rank].unshift(...points);
  return news;
}

async function poll() {
  const news = await fetchNews().catch(() => null);
  setTimeout(poll, POLL_MS);
  source = news ? "live" : "offline";
  run = news ?? run ?? JSON.parse(sessionStorage.getItem("run"));
  draw();
}

addEventListener("resize", draw);
addEventListener("change", draw);
if (run) draw();
else {
  // With these two, a reload shows the run even when the server is gone.
  navigator.serviceWorker?.register("offline.js");
  addEventListener("pagehide", () => run && sessionStorage.setItem("run", JSON.stringify(run)));
  poll();
}
