"use strict";
// Draws each timeline from the data beside its canvas (see page.py), and ties it to the source. Text is only ever text.

const AXIS = 22, FONT = "12px system-ui, sans-serif";
const tip = document.getElementById("tip");
const colour = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const sourceRows = [...document.querySelectorAll("tr[data-line]")];
let chosenLine = null;

function unpack(text, Type) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new Type(bytes.buffer);
}

function duration(seconds, digits = 3) {
  const [unit, size] = [["s", 1], ["ms", 1e-3], ["us", 1e-6]].find(([, size]) => seconds >= size) ?? ["ns", 1e-9];
  return seconds ? `${Number((seconds / size).toPrecision(digits))} ${unit}` : "0";
}

class Timeline {
  constructor(section) {
    const data = JSON.parse(section.querySelector("script").textContent);
    this.row = Number(section.dataset.row ?? 24);
    this.group = section.parentElement;  // its timelines share one axis
    this.seconds = data.seconds || 1e-9;
    const { texts } = data, stacks = data.stacks.map(numbers => numbers.map(number => texts[number]));
    this.activities = data.activities.map(([shade, stack, name, node]) => (
      { shade, lines: stacks[stack], name: texts[name], node: texts[node] }
    ));
    this.tracks = data.tracks.map(track => ({
      name: track.name,
      start: unpack(track.start, Float64Array),
      length: unpack(track.length, Float32Array),
      activity: unpack(track.activity, Uint32Array),
      fill: unpack(track.fill, Uint8Array),
    }));
    [this.from, this.to, this.drag] = [0, this.seconds, null];
    this.canvas = section.querySelector("canvas");
    this.canvas.style.height = `${this.height = AXIS + this.row * this.tracks.length}px`;
    this.listen();
  }

  get peers() { return timelines.filter(each => each.group === this.group); }

  timeAt(x) { return this.from + Math.min(Math.max((x - this.left) / this.width, 0), 1) * (this.to - this.from); }

  show(from, to) {
    const span = Math.min(Math.max(to - from, 1e-9), this.seconds);
    const first = Math.min(Math.max(from, 0), this.seconds - span);
    for (const each of this.peers) {
      [each.from, each.to] = [first, first + span];
      each.draw();
    }
  }

  draw() {
    const { canvas } = this, context = canvas.getContext("2d"), ratio = devicePixelRatio;
    if (!canvas.clientWidth) return;
    [canvas.width, canvas.height] = [canvas.clientWidth * ratio, this.height * ratio];
    context.scale(ratio, ratio);
    context.font = FONT;
    const widest = Math.max(...this.peers.flatMap(each => each.tracks).map(track => context.measureText(track.name).width));
    this.left = Math.ceil(Math.min(widest + 14, canvas.clientWidth / 3));
    this.width = canvas.clientWidth - this.left;
    this.drawAxis(context);
    const lit = this.activities.map(activity => chosenLine === null || activity.lines.includes(chosenLine));
    const shades = Array.from({ length: {{ charts.COLOURS }} }, (_, number) => colour(`c${number}`));
    const faded = colour("idle"), fills = this.activities.map((each, number) => lit[number] ? shades[each.shade] : faded);
    this.tracks.forEach((track, row) => this.drawTrack(context, track, AXIS + row * this.row, fills, lit));
    if (this.drag) {
      context.fillStyle = `${shades[0]}44`;
      context.fillRect(this.drag.from, AXIS, this.drag.to - this.drag.from, this.height);
    }
    canvas.dataset.shown = `${this.from} ${this.to}`;
  }

  drawAxis(context) {
    const span = this.to - this.from, rough = span * 110 / this.width, power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find(factor => factor * power >= rough);
    for (let count = Math.ceil(this.from / step); count * step <= this.to; count++) {
      const x = this.left + Math.round((count * step - this.from) / span * this.width);
      context.fillStyle = colour("rule");
      context.fillRect(x, 4, 1, this.height);
      context.fillStyle = colour("quiet");
      if (x < this.left + this.width - 45) context.fillText(duration(count * step, 10), x + 4, 14);
    }
  }

  // A column of pixels is as high as it is busy, in the colour of the slice that covers the most of it.
  drawTrack(context, track, top, fills, lit) {
    const { width } = this, scale = width / (this.to - this.from);
    const busy = new Float32Array(width), most = new Float32Array(width);
    const owner = track.owner = new Int32Array(width).fill(-1);
    let covered = 0;
    for (let i = 0; i < track.start.length && track.start[i] < this.to; i++) {
      const start = (track.start[i] - this.from) * scale, end = Math.min(start + track.length[i] * scale, width);
      for (let x = Math.max(Math.floor(start), 0); x < end; x++) {
        const right = Math.min(end, x + 1), claim = right - Math.max(start, x) + lit[track.activity[i]];
        busy[x] += Math.max(right - Math.max(start, covered, x), 0) * track.fill[i] / 255;
        if (claim > most[x]) [most[x], owner[x]] = [claim, i];
      }
      covered = Math.max(covered, end);
    }
    context.fillStyle = colour("rule");
    context.fillRect(0, top + this.row - 1, this.left + width, 1);
    context.fillStyle = colour("ink");
    context.fillText(track.name, 0, top + (this.row + 10) / 2, this.left - 8);
    owner.forEach((slice, x) => {
      if (slice < 0) return;
      const height = Math.max(Math.min(busy[x], 1) * this.row * 0.8, 2);
      const parts = slice !== owner[x - 1] && track.length[slice] * scale > 5;
      context.globalAlpha = parts ? 0.4 : 1;
      context.fillStyle = fills[track.activity[slice]];
      context.fillRect(this.left + x, top + this.row - 1 - height, 1, height);
    });
    context.globalAlpha = 1;
  }

  sliceAt({ offsetX, offsetY }) {
    const track = this.tracks[Math.floor((offsetY - AXIS) / this.row)], slice = track?.owner[Math.floor(offsetX - this.left)];
    if (!(slice >= 0)) return null;
    return { ...this.activities[track.activity[slice]], start: track.start[slice], length: track.length[slice] };
  }

  describe(event) {
    const slice = this.drag ? null : this.sliceAt(event);
    if (tip.hidden = !slice) return;
    const heading = `${slice.name}: ${duration(slice.length)} from ${duration(slice.start, 6)}`;
    tip.textContent = [heading, slice.node, ...slice.lines].filter(Boolean).join("\n");
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${event.clientY + 18}px`;
  }

  listen() {
    const on = (kind, handler) => this.canvas.addEventListener(kind, handler, { passive: false });
    on("pointerdown", event => { this.drag = { from: event.offsetX, to: event.offsetX }; });
    on("pointermove", event => {
      if (this.drag) { this.drag.to = event.offsetX; this.draw(); }
      this.describe(event);
    });
    on("pointerup", event => {
      const from = this.drag?.from ?? event.offsetX, ends = [this.timeAt(from), this.timeAt(event.offsetX)];
      this.drag = null;
      if (Math.abs(from - event.offsetX) > 4) this.show(Math.min(...ends), Math.max(...ends));
      else this.draw();
      this.dragged = Math.abs(from - event.offsetX) > 4;
    });
    // The page scrolls to the line, so wait to see whether a second click follows.
    on("click", event => {
      const lines = this.dragged ? null : this.sliceAt(event)?.lines;
      clearTimeout(this.pending);
      if (lines?.length && event.detail < 2) this.pending = setTimeout(() => reveal(lines.at(-1), this.group), 300);
    });
    on("dblclick", () => { choose(null); this.show(0, this.seconds); });
    on("pointerleave", () => { tip.hidden = true; if (this.drag) { this.drag = null; this.draw(); } });
    on("wheel", event => {
      const pans = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (!pans && !event.ctrlKey) return;
      event.preventDefault();
      const shift = pans ? (event.deltaX || event.deltaY) / this.width * (this.to - this.from) : 0;
      const factor = pans ? 1 : Math.exp(event.deltaY / 200), centre = this.timeAt(event.offsetX);
      this.show(centre + (this.from - centre) * factor + shift, centre + (this.to - centre) * factor + shift);
    });
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }
}

const timelines = [...document.querySelectorAll(".timeline")].map(section => new Timeline(section));
for (const timeline of timelines) timeline.draw();

function choose(line) {
  chosenLine = line;
  for (const row of sourceRows) row.classList.toggle("chosen", row.dataset.line === line);
  for (const timeline of timelines) timeline.draw();
}

// A page may show a file twice, as it was before and after: the rows beside the origin go first.
function reveal(line, origin) {
  const rows = sourceRows.filter(row => row.dataset.line === line);
  const row = rows.find(row => origin.closest(".machine")?.contains(row)) ?? rows[0];
  if (!row) return;
  choose(row.dataset.line);
  row.closest("details").open = true;
  row.scrollIntoView({ block: "center", behavior: "smooth" });
}

for (const row of sourceRows.filter(row => row.querySelector(".heat"))) {
  row.addEventListener("click", () => {
    if (String(getSelection())) return;
    choose(row.dataset.line === chosenLine ? null : row.dataset.line);
    const visible = timelines.find(timeline => timeline.canvas.checkVisibility());
    if (chosenLine) visible?.canvas.scrollIntoView({ block: "center", behavior: "smooth" });
  });
}

for (const row of document.querySelectorAll("[data-leads]")) {
  row.addEventListener("click", () => String(getSelection()) || reveal(row.dataset.leads, row));
}
