// Markdown as nodes. marked only lexes: elements are made here, from a fixed list, and all else stays text.
import { element } from "./dom.js";

// With these two rules off, HTML is lexed as the ordinary text that it is to us.
globalThis.marked?.use({ gfm: true, breaks: true, mangle: false, tokenizer: { html() {}, tag() {} } });

const WRAPPERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };

// Walks along the source as its text is placed, to learn which of it came from drafts.
class Painter {
  constructor({ text, drafted }, start, end) {
    this.source = text.slice(start, end);
    this.at = 0;
    this.drafted = drafted.filter(([a, b]) => b > start && a < end).map(([a, b]) => [a - start, b - start]);
    this.range = 0;
  }

  // Moves past the next `text`, and returns where it started; -1 if the lexer has rewritten it.
  pass(text) {
    const start = this.source.indexOf(text, this.at);
    if (start >= 0) this.at = start + text.length;
    return start;
  }

  // Moves past the end of a token that began at `start`, with the markup that closes it.
  leave(token, start) {
    if (start >= 0) this.at = Math.max(this.at, start + token.raw.trimEnd().length);
  }

  // The lexer makes four spaces of each tab that indents a line. Code that is copied needs them back.
  withTabs(code) {
    let at = this.at;
    return code.replace(/^( *)(\S.*)/gm, (line, spaces, rest) => {
      const end = this.source.indexOf(rest, at);
      if (end < 0) return line;
      at = end + rest.length;
      let start = end;
      let width = 0;
      while (width < spaces.length && /[ \t]/.test(this.source.charAt(start - 1))) {
        start -= 1;
        width += this.source[start] === "\t" ? 4 : 1;
      }
      return width === spaces.length ? this.source.slice(start, at) : line;
    });
  }

  // Line by line, since quotes and lists put markup between the lines.
  paint(text) {
    const nodes = new DocumentFragment();
    for (const line of text.split(/(\n)/).filter(Boolean)) {
      const start = this.pass(line);
      let done = 0;
      while (start >= 0 && this.range < this.drafted.length) {
        const [from, to] = this.drafted[this.range].map((place) => Math.min(place - start, line.length));
        if (from >= line.length) break;
        if (to > done) {
          const first = Math.max(from, done);
          nodes.append(line.slice(done, first), element("span", { className: "draft" }, line.slice(first, to)));
          done = to;
        }
        if (to === line.length) break;
        this.range += 1;
      }
      nodes.append(line.slice(done));
    }
    return nodes;
  }
}

// Only to the web or to mail, and only when clicked.
function link(address, label) {
  let url = null;
  try {
    url = new URL(address);
  } catch {
    return label;
  }
  if (!["http:", "https:", "mailto:"].includes(url.protocol)) return label;
  return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, label);
}

function copyButton(code) {
  const button = element("button", { type: "button" }, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Plain HTTP has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

function codeBlock(token, painter) {
  if (token.codeBlockStyle !== "indented") painter.pass(token.raw.split("\n", 1)[0]);
  const code = element("code", {}, painter.paint(painter.withTabs(token.text)));
  const caption = element("figcaption", {}, element("span", {}, token.lang ?? ""), copyButton(code));
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}

function list(token, painter) {
  const node = token.ordered ? element("ol", { start: token.start }) : element("ul");
  for (const item of token.items) {
    painter.pass(item.raw.match(/^\s*(\S*)/)[1]);
    if (item.task) painter.pass("]");
    const box = item.task ? (item.checked ? "☑ " : "☐ ") : "";
    node.append(element("li", {}, box, renderAll(item.tokens, painter)));
  }
  return node;
}

function table(token, painter) {
  const cell = (tag, { tokens }, i) => element(tag, { className: token.align[i] ?? "" }, renderAll(tokens, painter));
  const row = (tag, cells) => element("tr", {}, ...cells.map((one, i) => cell(tag, one, i)));
  const head = element("thead", {}, row("th", token.header));
  painter.pass(token.raw.split("\n")[1].trim());
  const body = element("tbody");
  for (const cells of token.rows) body.append(row("td", cells));
  return element("div", { className: "table", tabIndex: 0 }, element("table", {}, head, body));
}

// The lexer escapes the `text` of inline tokens for HTML, so these take their `raw` source.
function render(token, painter) {
  if (Object.hasOwn(WRAPPERS, token.type)) return element(WRAPPERS[token.type], {}, renderAll(token.tokens, painter));
  switch (token.type) {
    case "space":
    case "def":
      return "";
    case "heading":
      return element(`h${Math.min(token.depth + 2, 6)}`, {}, renderAll(token.tokens, painter));
    case "hr":
    case "br":
      return element(token.type);
    case "code":
      return codeBlock(token, painter);
    case "list":
      return list(token, painter);
    case "table":
      return table(token, painter);
    case "codespan":
      return element("code", {}, painter.paint(token.raw.replace(/^(`+)([^]*)\1$/, "$2").replace(/^ ([^]+) $/, "$1")));
    case "escape":
      return painter.paint(token.raw.slice(1));
    case "image":
      // Fetching it would tell its host what the model chose to put in the address.
      return element("span", {}, painter.paint(token.raw));
    case "link": {
      if (token.raw.startsWith("[")) return link(token.href, renderAll(token.tokens, painter));
      const address = token.raw.replace(/^<(.*)>$/, "$1");
      return link(token.href.replaceAll("&amp;", "&"), painter.paint(address));
    }
    default:
      return token.tokens ? renderAll(token.tokens, painter) : painter.paint(token.raw);
  }
}

function renderAll(tokens, painter) {
  const nodes = new DocumentFragment();
  for (const token of tokens) {
    const start = token.raw.includes("\n") ? -1 : painter.source.indexOf(token.raw, painter.at);
    nodes.append(render(token, painter));
    painter.leave(token, start);
  }
  return nodes;
}

// Where each top-level token starts in the text.
function locate(tokens, text) {
  let at = 0;
  return tokens.map((token) => {
    let start = null;
    for (const word of token.raw.match(/\S+/g) ?? []) {
      const found = text.indexOf(word, at);
      if (found < 0) continue;
      start ??= text.lastIndexOf("\n", found) + 1;
      at = found + word.length;
    }
    return start ?? at;
  });
}

// Shows a growing text. Blocks that have not changed keep their nodes, and with them the reader's selection and focus.
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #blocks = []; // the source of each
  #definitions = "";
  #text = "";

  show(part) {
    if (part.text === this.#text) return;
    this.#text = part.text;
    try {
      this.#showBlocks(part);
    } catch {
      // The program was built without the lexer, or the text is nested too deeply for it.
      this.#blocks = [];
      this.node.replaceChildren(element("p", { className: "plain" }, new Painter(part, 0, Infinity).paint(part.text)));
    }
  }

  #showBlocks(part) {
    const lexed = globalThis.marked.lexer(part.text);
    const tokens = lexed.filter((token) => token.type !== "space");
    const starts = locate(tokens, part.text);
    // A definition may make links of text that came before it.
    const definitions = JSON.stringify(lexed.links);
    if (definitions !== this.#definitions) this.#blocks = [];
    this.#definitions = definitions;
    const keys = tokens.map((token) => token.raw);
    let kept = 0;
    while (kept < keys.length && keys[kept] === this.#blocks[kept]) kept += 1;
    while (this.node.childNodes.length > kept) this.node.lastChild.remove();
    for (let i = kept; i < tokens.length; i += 1) {
      const painter = new Painter(part, starts[i], starts[i + 1] ?? Infinity);
      this.node.append(element("div", {}, render(tokens[i], painter)));
    }
    this.#blocks = keys;
  }
}
