// Plots the server's state over the last minute.
import { byId, element, rateText } from "./dom.js";

const SPAN_SECONDS = 60;
const HEIGHT = 30;

function bytesText(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power > 0 && value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const percent = (share) => `${Math.round(100 * share)}%`;
const hasLink = (now) => now.link_rate > 0;

// A counter's growth over another's. Where nothing happened there is no value, and the plot has a gap.
function share(part, whole) {
  const value = (now, before) =>
    now[whole] > before[whole] ? (now[part] - before[part]) / (now[whole] - before[whole]) : null;
  return {
    value,
    top: () => 1,
    text: (now, first) => (value(now, first) === null ? "–" : percent(value(now, first))),
    note: (now) => (now[whole] > 0 ? `${percent(now[part] / now[whole])} since start` : ""),
  };
}

// `value` is for one interval; `text` and `note` have the newest state, the oldest in view, and the values.
const PLOTS = [
  {
    id: "lanes",
    title: "Lanes",
    value: (now) => now.running,
    top: (now) => now.lanes,
    text: (now) => `${now.running} of ${now.lanes}`,
    note: (now) => `${now.waiting} waiting`,
  },
  {
    id: "rate",
    title: "Rate",
    value: (now, before) => (now.generated_tokens - before.generated_tokens) / (now.seconds - before.seconds),
    text: (now, first, values) => rateText(values.at(-1) ?? 0),
    note: (now, first, values) => `peak ${rateText(Math.max(0, ...values))}`,
  },
  { id: "acceptance", title: "Acceptance", ...share("accepted", "drafted") },
  { id: "cache", title: "Cache hits", ...share("cached_tokens", "prompt_tokens") },
  { id: "experts", title: "Expert hits", shown: hasLink, ...share("expert_hits", "experts_chosen") },
  {
    id: "link",
    title: "Experts fetched",
    shown: hasLink,
    value: (now, before) => (now.fetched_bytes - before.fetched_bytes) / (now.seconds - before.seconds),
    top: (now) => Math.max(now.link_rate, 1),
    text: (now, first, values) => `${bytesText(values.at(-1) ?? 0)}/s`,
    note: (now) => `${bytesText(now.fetched_bytes)} since start`,
  },
  {
    id: "memory",
    title: "Memory",
    value: (now) => now.lane_bytes + now.cache_bytes,
    text: (now) => bytesText(now.lane_bytes + now.cache_bytes),
    note: (now) =>
      `cache ${bytesText(now.cache_bytes)}, lanes ${bytesText(now.lane_bytes)} of ${bytesText(now.pool_bytes)}`,
  },
];

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const views = PLOTS.map((plot) => {
  const view = {
    text: element("b", {}, "–"),
    note: element("small"),
    area: svg("path", { class: "area" }),
    line: svg("path", { class: "line" }),
  };
  const box = { viewBox: `0 0 ${SPAN_SECONDS} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  const caption = element("figcaption", {}, element("span", {}, plot.title), view.text);
  const picture = svg("svg", box, view.area, view.line);
  view.figure = element("figure", { id: `plot-${plot.id}` }, caption, picture, view.note);
  view.figure.hidden = Boolean(plot.shown);
  byId("live").append(view.figure);
  return view;
});

let states = [];

export function plot(now) {
  const last = states.at(-1);
  // Another process counts from zero.
  const goesOn = now.started_at === last?.started_at && now.seconds > last.seconds;
  if (!goesOn || now.generated_tokens < last.generated_tokens) states = [];
  states = [...states.filter((state) => now.seconds - state.seconds <= SPAN_SECONDS), now];
  const x = (state) => (SPAN_SECONDS - (now.seconds - state.seconds)).toFixed(2);

  PLOTS.forEach(({ value, top, text, note, shown }, index) => {
    const values = states.slice(1).map((state, i) => value(state, states[i]));
    const highest = top?.(now) ?? Math.max(1, ...values) * 1.1;
    let line = "";
    let area = "";
    // A step an interval, since each value is a mean over one.
    values.forEach((amount, i) => {
      if (amount === null) return;
      const [left, right, y] = [x(states[i]), x(states[i + 1]), (HEIGHT * (1 - amount / highest)).toFixed(2)];
      line += `${(values[i - 1] ?? null) === null ? "M" : "L"}${left} ${y}H${right}`;
      area += `M${left} ${HEIGHT}V${y}H${right}V${HEIGHT}Z`;
    });
    const view = views[index];
    view.figure.hidden = shown ? !shown(now) : false;
    view.line.setAttribute("d", line);
    view.area.setAttribute("d", area);
    view.text.textContent = text(now, states[0], values);
    view.note.textContent = note(now, states[0], values);
  });
}
