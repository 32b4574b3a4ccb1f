// Talks to the server.
import { recall, remember } from "./dom.js";

let key = recall("key", "");

export function setKey(value) {
  key = value;
  remember("key", value);
}

// Its message is fit to show. The status is 0 if no answer came.
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the server compares them with its key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  let response;
  try {
    response = await fetch(path, { ...options, headers, cache: "no-store" });
  } catch {
    throw new Failure("The server cannot be reached.");
  }
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const cause = answer?.error?.message ?? response.statusText;
  throw new Failure(`The server answered ${response.status}: ${cause}`, response.status);
}

export async function fetchState() {
  const response = await call("page/state", { signal: AbortSignal.timeout(10000) });
  return response.json().catch(() => {
    throw new Failure("The server's state cannot be read.");
  });
}

// Calls `onChunk` with each chunk of a chat completion. `seed` is a string of digits: a Number holds only 53 bits.
export async function streamChat({ seed, ...fields }, signal, onChunk) {
  const rest = JSON.stringify({ ...fields, stream: true, return_token_ids: true, mark_drafts: true });
  const body = `{"seed":${seed},${rest.slice(1)}`;
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure("The connection broke before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Failure(`The reply failed: ${chunk.error.message}`, 500);
      onChunk(chunk);
    }
  }
}
