// A verdict is stored under its row of the sheet, so all pages of one table of detections share their verdicts.
const bar = document.querySelector("nav");
const prefix = `dcasefast-review ${bar.dataset.key} `;
const cards = [...document.querySelectorAll(".detection")];
const [dialog, nameField, count] = ["dialog", "#name", "#count"].map((name) => document.querySelector(name));
const classes = [...document.querySelectorAll("#classes option")].map((option) => option.value);
const audio = new Audio();
const verdicts = new Map(); // from a row to [verdict, new name]
const changes = []; // each card that was judged, with the verdict that it had before
let current = cards[0];
let isKept = true; // by the browser
let isSaved = true;

function load() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(prefix));
    if (isKept) verdicts.clear();
    for (const key of keys) verdicts.set(key.slice(prefix.length), JSON.parse(localStorage.getItem(key)));
  } catch {
    isKept = false;
  }
  cards.forEach(showVerdict);
  showCounts();
}

function store(card, verdict) {
  const row = card.dataset.row;
  if (verdict) verdicts.set(row, verdict);
  else verdicts.delete(row);
  isSaved = false;
  try {
    if (verdict) localStorage.setItem(prefix + row, JSON.stringify(verdict));
    else localStorage.removeItem(prefix + row);
  } catch {
    isKept = false;
  }
  showVerdict(card);
  showCounts();
}

function showVerdict(card) {
  const [verdict, name] = verdicts.get(card.dataset.row) ?? [];
  if (verdict) card.dataset.verdict = verdict;
  else delete card.dataset.verdict;
  card.querySelector("output").textContent = name ? `→ ${name}` : (verdict ?? "");
}

function showCounts() {
  const judged = document.querySelectorAll("[data-verdict]").length;
  const earlier = verdicts.size > judged ? `, and ${verdicts.size - judged} on other pages` : "";
  const warning = isKept ? "" : ". This browser cannot remember them: save before you leave";
  count.textContent = `${judged} of ${cards.length} judged${earlier}${warning}`;
  count.className = isKept ? "" : "unkept";
  for (const section of document.querySelectorAll("section")) {
    const all = section.querySelectorAll("[data-verdict]").length;
    const accepted = section.querySelectorAll("[data-verdict=accepted]").length;
    section.querySelector("output").textContent = all ? `. Accepted ${accepted} of ${all} judged.` : "";
  }
}

function select(card) {
  audio.pause();
  current.removeAttribute("aria-current");
  current.querySelector(".playhead").hidden = true;
  current = card;
  card.setAttribute("aria-current", "true");
}

function moveTo(card) {
  if (!card) return;
  select(card);
  card.scrollIntoView({ block: "nearest" });
  if (document.querySelector("#autoplay").checked) play();
}

function play(share = 0) {
  audio.src = current.querySelector(".sound").textContent;
  audio.onloadedmetadata = () => (audio.currentTime = share * audio.duration);
  audio.play().catch(() => {}); // the next card may interrupt it
}

function follow() {
  const playhead = current.querySelector(".playhead");
  playhead.style.left = `${(100 * audio.currentTime) / audio.duration}%`;
  playhead.hidden = audio.paused;
  if (!audio.paused) requestAnimationFrame(follow);
}

function judge(verdict, name = "") {
  changes.push([current, verdicts.get(current.dataset.row)]);
  store(current, [verdict, name]);
  moveTo(cards[cards.indexOf(current) + 1]);
}

function rename(typed) {
  const known = [...classes, ...[...verdicts.values()].map(([, name]) => name)];
  const name = known.find((own) => own === typed) ?? known.find((own) => own.toLowerCase() === typed.toLowerCase()) ?? typed;
  if (name === current.closest("section").dataset.label) judge("accepted");
  else if (name) judge("renamed", name);
}

// A spreadsheet would work out a name that starts like a formula.
const cell = (text) => text && `"${text.replace(/^'*[-+=@]/, "'$&").replaceAll('"', '""')}"`;

function save() {
  const rows = [...verdicts].map(([row, [verdict, name]]) => `${row},${verdict},${cell(name)}\n`).sort();
  const link = document.createElement("a");
  // Without the byte-order mark, Excel does not read UTF-8.
  link.href = URL.createObjectURL(new Blob([`\ufeff${bar.dataset.header}\n`, ...rows], { type: "text/csv" }));
  link.download = "verdicts.csv";
  link.click();
  isSaved = true;
}

const actions = {
  accept: () => judge("accepted"),
  reject: () => judge("rejected"),
  rename() {
    nameField.value = dialog.returnValue = "";
    dialog.showModal();
  },
  undo() {
    const [card, before] = changes.pop() ?? [current];
    store(card, before);
    moveTo(card);
  },
  play: () => (audio.paused ? play() : audio.pause()),
  previous: () => moveTo(cards[cards.indexOf(current) - 1]),
  next: () => moveTo(cards[cards.indexOf(current) + 1]),
  save,
};
const keys = { a: "accept", r: "reject", n: "rename", u: "undo", s: "save", " ": "play", arrowleft: "previous", arrowright: "next" };

for (const [name, action] of Object.entries(actions)) document.getElementById(name).addEventListener("click", action);
// Space would otherwise also press the button that was clicked last.
bar.addEventListener("click", (click) => click.detail && document.activeElement.blur());
document.addEventListener("keydown", (press) => {
  // In another alphabet, a key counts by its place.
  const key = /^[ -~]+$/.test(press.key) ? press.key : press.code.replace("Key", "");
  const action = keys[key.toLowerCase()];
  const isForButton = action === "play" && bar.contains(press.target);
  if (!action || isForButton || dialog.open || press.ctrlKey || press.metaKey || press.altKey) return;
  press.preventDefault();
  if (!press.repeat || key.startsWith("Arrow")) actions[action]();
});
dialog.querySelector("form").addEventListener("submit", (submit) => {
  if (submit.submitter.value) rename(nameField.value.trim().replace(/\s+/g, " "));
});
audio.addEventListener("playing", follow);
window.addEventListener("storage", load);
window.addEventListener("beforeunload", (leaving) => isKept || isSaved || leaving.preventDefault());

const nearby = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      target.querySelector("img").src = target.querySelector(".picture").textContent;
      nearby.unobserve(target);
    }
  },
  { rootMargin: "100%" },
);
for (const card of cards) {
  nearby.observe(card);
  card.addEventListener("click", (click) => {
    select(card);
    const box = click.target.closest(".spectrogram")?.getBoundingClientRect();
    if (box) play((click.clientX - box.left) / box.width);
  });
}

load();
select(cards.find((card) => !card.dataset.verdict) ?? cards[0]);
history.scrollRestoration = "manual";
if (current !== cards[0]) current.scrollIntoView({ block: "center" });
