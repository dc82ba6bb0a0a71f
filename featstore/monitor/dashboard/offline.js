// A service worker that keeps a copy of the page, for a reload after the server has gone.

const CACHE = "featstore-monitor";
const PAGE = registration.scope;

async function load(request) {
  const cache = await caches.open(CACHE);
  const response = await fetch(request).catch(() => null);
  if (!response) return (await cache.match(PAGE)) ?? Response.error();
  if (response.headers.has("X-Featstore-Monitor")) await cache.put(PAGE, response.clone());
  else await registration.unregister(); // Another program has this port now.
  return response;
}

addEventListener("install", (event) => event.waitUntil(load(PAGE)));
addEventListener("fetch", (event) => {
  if (event.request.url === PAGE) event.respondWith(load(event.request));
});
