// A reply as plain data: how it is gathered from a stream, and how two are compared.
import { Failure, streamChat } from "./api.js";

// `drafted` holds the rising [start, end) ranges of the text that accepted drafts gave.
const emptyPart = () => ({ text: "", drafted: [] });

export function newReply(request) {
  return {
    request, // all but its messages
    reasoning: emptyPart(),
    content: emptyPart(),
    tokens: [],
    ending: null, // "stop", "length", "stopped" or "failed"
    error: null,
    rate: null,
    sha: null,
    server: null,
    accepted: null,
    drafted: null,
  };
}

function extend(part, text, fromDraft) {
  if (!text) return;
  const start = part.text.length;
  part.text += text;
  if (!fromDraft) return;
  if (part.drafted.at(-1)?.[1] !== start) part.drafted.push([start, start]);
  part.drafted.at(-1)[1] = part.text.length;
}

// The server's token_sha256, for a reply that ended before it was sent. Browsers hash only on HTTPS and localhost.
async function tokenSha(tokens) {
  if (!crypto.subtle || tokens.length === 0) return null;
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(tokens.join(",")));
  return Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

// Fills `reply` until it has an ending. Returns the failure, if there was one.
export async function gather(reply, messages, signal, onChange) {
  let firstTokenAt = null;
  let ending = "stop";
  let failure = null;
  try {
    await streamChat({ ...reply.request, messages }, signal, (chunk) => {
      const [choice] = chunk.choices;
      extend(reply.reasoning, choice.delta.reasoning_content, choice.from_draft);
      extend(reply.content, choice.delta.content, choice.from_draft);
      reply.server = chunk.system_fingerprint;
      reply.tokens.push(...choice.token_ids);
      if (reply.tokens.length > 0) firstTokenAt ??= performance.now();
      const seconds = (performance.now() - firstTokenAt) / 1000;
      if (reply.tokens.length > 1 && seconds > 0.05) reply.rate = (reply.tokens.length - 1) / seconds;
      if (choice.finish_reason) {
        ending = choice.finish_reason;
        reply.rate = chunk.tensorfold.tokens_per_second || null;
        reply.sha = chunk.tensorfold.token_sha256;
        reply.accepted = chunk.speculative.accepted;
        reply.drafted = chunk.speculative.drafted;
      }
      onChange();
    });
  } catch (error) {
    ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) {
      failure = error instanceof Failure ? error : new Failure(`The reply cannot be read: ${error.message}`);
    }
  }
  reply.sha ??= await tokenSha(reply.tokens);
  reply.error = failure?.message ?? null;
  reply.ending = ending;
  return failure;
}

export const isCutOff = (reply) => reply.ending === "stopped" || reply.ending === "failed";

// The same request with nothing that speeds it up, as far as the reply got.
export function plainRequest(reply) {
  return { ...reply.request, draft: false, cache: false, ...(isCutOff(reply) && { max_tokens: reply.tokens.length }) };
}

// The place of the first token at which two replies differ, or -1.
export function firstDifference(a, b) {
  const place = a.tokens.findIndex((token, i) => token !== b.tokens[i]);
  return place < 0 && a.tokens.length < b.tokens.length ? a.tokens.length : place;
}
