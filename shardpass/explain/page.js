"use strict";

const LINE_HEIGHT = 18; // as in page.css
const MAX_COLUMNS = 4000;

// Only the lines in view are in the document, so a listing may be of any length.
class Listing {
  constructor(box, text) {
    this.box = box;
    this.lines = text.split("\n");
    this.marked = 0;
    box.firstElementChild.style.height = `${this.lines.length * LINE_HEIGHT}px`;
    box.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(box);
  }

  mark(line) {
    this.marked = line;
    this.box.scrollTo(0, line * LINE_HEIGHT - this.box.clientHeight / 2);
    this.draw();
  }

  draw() {
    const first = Math.max(0, Math.floor(this.box.scrollTop / LINE_HEIGHT) - 20);
    const shown = this.lines.slice(first, first + Math.ceil(this.box.clientHeight / LINE_HEIGHT) + 40);
    const view = this.box.querySelector("pre");
    view.style.top = `${first * LINE_HEIGHT}px`;
    view.replaceChildren(...shown.map((text, i) => {
      const row = document.createElement(first + i + 1 === this.marked ? "mark" : "span");
      row.dataset.number = first + i + 1;
      row.textContent = text.length > MAX_COLUMNS ? `${text.slice(0, MAX_COLUMNS)} ...` : text;
      return row;
    }));
  }
}

const texts = JSON.parse(document.getElementById("listings").textContent);
const listings = Object.fromEntries(
  Object.entries(texts).map(([id, text]) => [`#${id}`, new Listing(document.getElementById(id), text)]));
const table = document.querySelector("#collectives table");
const body = table.tBodies[0];

// Either link of a pair shows both ends; the browser's Back returns to the table.
body.addEventListener("click", (event) => {
  if (!event.target.matches("a[data-line]")) return;
  for (const link of event.target.parentElement.children) listings[link.hash].mark(Number(link.dataset.line));
});

table.tHead.addEventListener("click", (event) => {
  const heading = event.target.closest("th");
  if (!heading) return;
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : heading.classList.contains("number");
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const collator = new Intl.Collator("en", {numeric: true});
  const compare = (a, b) => (a.dataset.value ? a.dataset.value - b.dataset.value
                                             : collator.compare(a.textContent, b.textContent));
  const column = heading.cellIndex;
  const rows = [...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column]) * (descending ? -1 : 1));
  for (const row of rows) body.append(row);
});

document.querySelector("#collectives input").addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const row of body.rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
});
