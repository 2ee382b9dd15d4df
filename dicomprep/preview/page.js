// The findings, the grid with its search and filters, the list of stacks, and one image enlarged.

const IMAGES_AT_ONCE = 60;
const FINDINGS_AT_ONCE = 6;
const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

const images = data.images.row.values.map((_, place) => {
  const pairs = Object.entries(data.images).map(([name, { values, codes }]) => [name, values[codes?.[place] ?? place]]);
  const image = Object.fromEntries(pairs);
  return { ...image, findings: [], text: [image.path, image.patient, image.description].join("\n").toLowerCase() };
});
const byRow = new Map(images.map((image) => [image.row, image]));
for (const finding of data.findings) byRow.get(finding.row).findings.push(finding);
const stackOf = new Map(data.stacks.flatMap((stack) => stack.all.map((row) => [row, stack])));
const ticked = new Set();

const urgency = (image) => (image.findings.length ? 2 : +image.flags.some((flag) => !data.routine.includes(flag)));
const hasPicture = (image) => +(image.row in data.pictures);
images.sort(
  (a, b) => (b.error ?? -1) - (a.error ?? -1) || urgency(b) - urgency(a) || hasPicture(b) - hasPicture(a) || a.row - b.row,
);

// Fill a list a few items at a time, with a button for more.
function fill(list, button, items, atOnce, render) {
  list.replaceChildren();
  const more = () => {
    const added = items.slice(list.children.length, list.children.length + atOnce).map(render);
    list.append(...added);
    button.hidden = list.children.length === items.length;
    button.textContent = `Show more: ${(items.length - list.children.length).toLocaleString("en")} left`;
    return added[0];
  };
  button.onclick = () => more().querySelector("button").focus();
  more();
}

function chip(name) {
  return make("span", { className: `chip${data.routine.includes(name) ? " routine" : ""}`, title: data.meanings[name] ?? "" }, name);
}

function tickBox({ row }) {
  const box = make("input", { type: "checkbox", className: "tick", value: row, checked: ticked.has(row) });
  box.onchange = () => tick([row], box.checked);
  return make("label", {}, box, make("b", {}, ` Row ${row}`));
}

function tick(rows, isTicked) {
  for (const row of rows) isTicked ? ticked.add(row) : ticked.delete(row);
  for (const box of all(".tick")) box.checked = ticked.has(+box.value);
  byId("save").textContent = `Save ${plural(ticked.size, "row")} for --rows`;
  byId("save").disabled = byId("untick-all").disabled = !ticked.size;
}

function save() {
  const lines = [...ticked].sort((a, b) => a - b).map((row) => `${row},${byRow.get(row).identity}\n`);
  const href = URL.createObjectURL(new Blob(["row,identity\n", ...lines], { type: "text/csv" }));
  make("a", { href, download: "rows.csv" }).click();
}

function caption(image, ...details) {
  const stack = stackOf.get(image.row);
  return make(
    "figcaption",
    {},
    make("span", {}, tickBox(image), ` ${image.modality}, ${image.size}`),
    make("bdi", { className: "path" }, image.path),
    image.patient && make("span", { className: "quiet" }, "Patient ", make("bdi", {}, image.patient)),
    image.description && make("bdi", { className: "quiet" }, image.description),
    ...image.captions.map((text) => make("bdi", { className: "label" }, text)),
    image.verdict && make("bdi", { className: "verdict" }, `${image.verdict}; error ${image.error.toFixed(2)}`),
    make("span", { className: "chips" }, ...[...new Set(image.findings.map((finding) => finding.finding)), ...image.flags].map(chip)),
    ...details,
    stack && make("button", { className: "open-stack", onclick: () => Viewer.open(stack, image.row) }, "Open stack"),
  );
}

function enlargeButton(image, among) {
  const onclick = () => enlarge(among, among.indexOf(image));
  return make("button", { className: "bare enlarge", ariaLabel: `Enlarge row ${image.row}`, onclick }, pictureOf(image.row));
}

function enlarge(among, place) {
  const image = among[place];
  const picture = data.pictures[image.row];
  const isReduced = !picture || Math.max(picture.width, picture.height) < Math.min(data.side, 1024);
  const notes = [
    `Window: ${image.window}.`,
    ...image.findings.map((finding) => finding.why),
    ...image.flags.map((flag) => `${flag}: ${data.meanings[flag]}.`),
    ...image.notes,
    isReduced && "To see it at its full size, tick it, save the list, and make the page again with --rows.",
  ];
  const details = notes.filter(Boolean).map((note) => make("span", { className: "note" }, note));
  byId("enlarged").replaceChildren(make("figure", {}, pictureOf(image.row), caption(image, ...details)));
  byId("previous").onclick = () => enlarge(among, (place + among.length - 1) % among.length);
  byId("next").onclick = () => enlarge(among, (place + 1) % among.length);
  if (!byId("zoom").open) byId("zoom").showModal();
  if (!byId("zoom").contains(document.activeElement)) byId("next").focus();
}

function evidence(finding) {
  const pair = [finding.row, finding.beside].map((row) => byRow.get(row));
  const [flagged, beside] = pair;
  const role = finding.other === null ? "For comparison" : "The earlier one";
  const sides = [
    [flagged, tickBox(flagged)],
    [beside, make("b", {}, `${role}: row ${beside.row}`)],
  ].map(([image, title]) =>
    make("figure", {}, enlargeButton(image, pair), make("figcaption", {}, title, make("bdi", { className: "path" }, image.path))),
  );
  return make("article", {}, make("div", { className: "pair" }, ...sides), make("p", {}, chip(finding.finding), ` ${finding.why}`));
}

// One finding of each kind in turn, so that a thousand copies don't hide the one inverted image.
function inTurn(findings) {
  const seen = {};
  const turns = new Map(findings.map((entry) => [entry, (seen[entry.finding] = (seen[entry.finding] ?? 0) + 1)]));
  return [...findings].sort((a, b) => turns.get(a) - turns.get(b));
}

const FILTERS = {
  finding: (image) => image.findings.flatMap((entry) => [entry.finding, ...(entry.crosses ? ["across the split"] : [])]),
  flag: (image) => image.flags,
  label: (image) => image.classes,
  modality: (image) => [image.modality],
};

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const isSought = (image) => words.every((word) => image.text.includes(word) || word === `${image.row}`);
  const chosen = Object.entries(FILTERS).filter(([name]) => byId(name).value);
  const found = images.filter((image) => isSought(image) && chosen.every(([name, of]) => of(image).includes(byId(name).value)));
  const card = (image) => make("figure", {}, enlargeButton(image, found), caption(image));
  fill(byId("grid"), byId("more-images"), found, IMAGES_AT_ONCE, card);
  byId("shown").textContent = `${found.length.toLocaleString("en")} of ${plural(images.length, "image")}`;
  byId("tick-all").onclick = () => tick(found.map((image) => image.row), true);

  const rows = new Set(found.map((image) => image.row));
  const stacks = data.stacks.filter((stack) => found.length === images.length || stack.all.some((row) => rows.has(row)));
  const entry = (stack) =>
    make("button", { onclick: () => Viewer.open(stack) }, make("b", {}, stack.about), make("bdi", { className: "path" }, stack.paths[0]));
  byId("stack-list")?.replaceChildren(...stacks.map(entry));
}

for (const [name, of] of Object.entries(FILTERS)) {
  const values = [...new Set(images.flatMap(of))].sort();
  byId(name).append(...values.map((value) => new Option(value, value)));
  byId(name).parentElement.hidden = !values.length;
  byId(name).onchange = filter;
}
for (const button of all("[data-filter]")) {
  button.onclick = () => {
    for (const name of ["search", ...Object.keys(FILTERS)]) byId(name).value = "";
    byId(button.dataset.filter).value = button.value;
    filter();
    byId("images").scrollIntoView();
    byId(button.dataset.filter).focus({ preventScroll: true });
  };
}
for (const button of all("[data-row]")) button.onclick = () => enlarge([byRow.get(+button.dataset.row)], 0);
for (const button of all(".close")) button.onclick = () => button.closest("dialog").close();
byId("zoom").addEventListener("keydown", (event) => {
  if (!event.target.matches("select") && !event.altKey) byId({ ArrowLeft: "previous", ArrowRight: "next" }[event.key])?.click();
});
byId("search").oninput = filter;
byId("untick-all").onclick = () => tick([...ticked], false);
byId("save").onclick = save;
wireLooks(() => Viewer.current?.draw());
tick([], false);
filter();
fill(byId("evidence"), byId("more-evidence"), inTurn(data.findings), FINDINGS_AT_ONCE, evidence);
