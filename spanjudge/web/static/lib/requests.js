// The one way to ask the server for something, once or over and over.

import { sentence } from "./dom.js";
import { markStale } from "./notices.js";

const POLL_TIMEOUT_MS = 30_000;
const LONGEST_WAIT_MS = 5000;

/** Fetch, or throw an error that has the server's own words and its `status`. An AbortSignal cancels it. */
export async function send(method, address, body, { signal, headers } = {}) {
  const asIs = body === undefined || body instanceof Blob;
  const sent = asIs ? { body, headers } : { body: JSON.stringify(body), headers: { "Content-Type": "application/json", ...headers } };
  const response = await fetch(address, { method, signal, ...sent }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status } = response;
  const { detail = `the server answered ${status}` } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(status === 401 ? "Your login has ended." : sentence(detail)), { status });
}

export const json = async (...request) => (await send(...request)).json();
export const html = async (...request) => (await send(...request)).text();
/** Run one of the workspace's operations, such as "datasets/edit". */
export const operate = async (name, body) => (await json("POST", `/v1/workspace/${name}`, body)).data;

/** Call `step({signal})` until it returns true. A failure shows on the page and is retried, unless it is a 404. */
export async function poll(step, everyMs) {
  for (let waitMs = everyMs; ; ) {
    await new Promise((resolve) => setTimeout(resolve, waitMs));
    try {
      const finished = await step({ signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
      markStale(null);
      if (finished) return;
      waitMs = everyMs;
    } catch (error) {
      markStale(error, { retrying: error.status !== 404 });
      if (error.status === 404) return;
      waitMs = Math.max(everyMs, Math.min(waitMs * 2, LONGEST_WAIT_MS));
    }
  }
}
