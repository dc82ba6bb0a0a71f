// Polls the server and redraws.

import { $ } from "./common.js";
import { drawCharts } from "./history.js";
import { alerts, featureRows, summary, workerCard } from "./workers.js";

const POLL_MS = 1000;
const HISTORY_SECONDS = 600;

const history = new Map();
let time = -1;

function show({ workers, time_seconds, history: news }) {
  if (time_seconds < time) location.reload(); // Another run has taken this port.
  time = time_seconds;
  for (const [rank, points] of Object.entries(news)) {
    const all = [...(history.get(+rank) ?? []), ...points];
    const kept = all.filter((point) => point.time_seconds > time - HISTORY_SECONDS);
    history.set(+rank, kept);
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
