// The Markdown that models write, rendered as it streams. A model's text only ever
// becomes text nodes, and the address of a link.

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Every search for a closing mark is bounded, so a line costs time linear in its length.
const inlineMarks = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>.!+$-])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/(?:[\w#-'*-;=?@~!]|\([\w%-]{0,100}\)){0,2000}(?:[\w/=#-]|\([\w%-]{0,100}\)))/,
    /(?<mark>\*{2,3}|~~|(?<![\w*])[*_]|(?<!\w)__)(?![\s*_])(?<inner>.{1,500}?)(?<!\s)(?:(?<!\*)|(?=\*\*))\k<mark>(?![*_])(?!(?<=_)\w)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

// inline returns the nodes of one line's text.
function inline(text) {
  const nodes = document.createDocumentFragment();
  let end = 0;
  for (const match of text.matchAll(inlineMarks)) {
    nodes.append(text.slice(end, match.index), marked(match.groups) ?? match[0]);
    end = match.index + match[0].length;
  }
  nodes.append(text.slice(end));
  return nodes;
}

function marked({ escaped, code, label, target, address, mark, inner }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (address) return link(address, address);
  // An image is a link too: loading it would tell its host what the model put in the address.
  if (target) return link(target, label && !label.includes("://") ? inline(label) : label || target);
  if (mark === "***") return element("strong", {}, element("em", {}, inline(inner)));
  return element(mark === "~~" ? "del" : mark.length === 2 ? "strong" : "em", {}, inline(inner));
}

function link(href, label) {
  return /^https?:\/\//i.test(href) ? element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label) : null;
}

const ruleLine = /^ {0,3}(?:-[- ]*|\*[* ]*|_[_ ]*)$/;
const isRule = (line) => ruleLine.test(line) && line.replaceAll(" ", "").length >= 3;
const indentOf = (line) => line.search(/[^ ]|$/);
const maxNesting = 12;
// An unfinished line is parsed again on each write. Past this length, more is added as plain text until it ends.
const maxDraft = 4000;

// Markdown renders a text that arrives in pieces. A finished line is parsed once and its
// nodes are never touched again, so a write costs the same however long the text is.
class Markdown {
  #root;
  // The open quotes and list items, outermost first, and the open paragraph, table or code.
  #state = { containers: [], leaf: null };
  // The unfinished line, and the nodes that show it for now.
  #draft = "";
  #draftNodes = [];
  #overflow = null;

  constructor(root) {
    this.#root = root;
  }

  write(text) {
    if (this.#draft.length > maxDraft && !text.includes("\n")) {
      // The browser lays a block out whole, so the overflow goes into several.
      if (!this.#overflow || this.#overflow.length > maxDraft) {
        this.#overflow = this.#add(this.#root, element("div")).appendChild(new Text());
      }
      this.#overflow.appendData(text);
      this.#draft += text;
      return;
    }
    for (const node of this.#draftNodes) node.remove();
    this.#overflow = null;
    const lines = (this.#draft + text).split(/\r?\n/);
    this.#draft = lines.pop();
    for (const line of lines) this.#state = this.#line(line);
    this.#draftNodes = [];
    if (this.#draft) this.#line(this.#draft);
  }

  // end renders the last line as a finished one.
  end() {
    if (this.#draft) this.write("\n");
  }

  #add(parent, node) {
    this.#draftNodes.push(node);
    return parent.appendChild(node);
  }

  // #line adds the nodes of a line, and returns the state after it.
  #line(line) {
    const { containers: before, leaf } = this.#state;
    const containers = [];
    for (const container of before) {
      const indent = indentOf(line);
      if (container.list) {
        // Models indent by two whatever the marker's width, and code often not at all.
        if (indent < container.indent + 2 && line.trim() && !leaf?.fence) break;
        line = line.slice(Math.min(indent, container.width));
      } else {
        if (line[indent] !== ">") break;
        line = line.slice(indent + 1).replace(/^ /, "");
      }
      containers.push(container);
    }
    const continued = containers.length === before.length;
    if (continued && leaf?.fence) return { containers, leaf: this.#codeLine(line, leaf) };

    const kept = containers.length;
    while (containers.length < maxNesting && !isRule(line)) {
      const marker = /^( *)(?:> ?|([-*+]|(\d{1,9})[.)]) )/.exec(line);
      if (!marker) break;
      const sibling = containers.length === kept ? before[kept] : null;
      containers.push(this.#open(marker, containers.at(-1)?.node ?? this.#root, sibling));
      line = line.slice(marker[0].length);
    }
    const open = continued && containers.length === kept ? leaf : null;
    return { containers, leaf: this.#leafLine(line, containers.at(-1)?.node ?? this.#root, open) };
  }

  // #open starts a quote or a list item. An item joins the list of the one before it.
  #open([marker, spaces, bullet, number], parent, sibling) {
    if (!bullet) return { node: this.#add(parent, element("blockquote")) };
    const tag = number ? "ol" : "ul";
    const list = sibling?.list?.localName === tag ? sibling.list : this.#add(parent, element(tag, number && { start: number }));
    return { list, node: this.#add(list, element("li")), indent: spaces.length, width: marker.length };
  }

  #codeLine(line, code) {
    const text = line.trim();
    if (text.startsWith(code.fence) && !text.replaceAll(code.fence[0], "")) return null;
    this.#add(code.node, element("code", {}, line.slice(Math.min(indentOf(line), code.indent)) + "\n"));
    return code;
  }

  #leafLine(line, parent, open) {
    const text = line.trim();
    if (!text) return null;
    const fence = /^(?:`{3,}(?=[^`]*$)|~{3,})/.exec(text);
    if (fence) return { node: this.#add(parent, element("pre")), fence: fence[0], indent: indentOf(line) };
    const level = /^#{1,6}(?= )/.exec(text)?.[0].length;
    if (level || isRule(line)) {
      // The page's own title is the h1.
      this.#add(parent, level ? element(`h${Math.min(level + 1, 6)}`, { dir: "auto" }, inline(text.slice(level + 1))) : element("hr"));
      return null;
    }
    if (text[0] === "|" && (open?.align || /.\|$/.test(text))) return this.#tableLine(text, parent, open?.align && open);
    const paragraph = open && !open.align ? open : { node: this.#add(parent, element("p")) };
    this.#add(paragraph.node, element("span", { dir: "auto" }, inline(text)));
    return paragraph;
  }

  #tableLine(text, parent, table) {
    const cells = text.slice(1).replace(/(?<!\\)\|$/, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
    if (table?.headerOnly && /^[-|: ]+$/.test(text)) {
      return { node: table.node, align: cells.map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right")) };
    }
    const tag = table ? "td" : "th";
    table ||= { node: this.#add(parent, element("table")), align: [] };
    const row = this.#add(table.node, element("tr"));
    cells.forEach((cell, i) => (row.appendChild(element(tag, {}, inline(cell))).style.textAlign = table.align[i] ?? ""));
    return { ...table, headerOnly: tag === "th" };
  }
}
