// Draws the plots, and shows the layer of the cell that was clicked.
const { plots, positions } = JSON.parse(document.getElementById("data").textContent);
const chooser = document.getElementById("layer");
const cell = document.getElementById("cell");

function showLayer(row, note) {
  chooser.selectedIndex = row;
  cell.textContent = note;
  document.querySelectorAll(".layer").forEach((panel, n) => (panel.hidden = n !== row));
}

// A column covers the positions from its own up to the next one's. The last one's end is not known.
function covered(column) {
  const [first, end] = [positions[column], positions[column + 1] ?? Infinity];
  if (end - first === 1 || (end === Infinity && first - positions[column - 1] === 1)) {
    return { first, end, name: `position ${first}` };
  }
  return { first, end, name: `the worst of positions ${first} ${end === Infinity ? "and up" : `to ${end - 1}`}` };
}

function showCell(name, plot, { x, y }) {
  const [row, column] = [Math.floor(y), Math.floor(x)];
  if (!(row >= 0 && row < chooser.length && column >= 0 && column < positions.length)) return;
  const ratio = plot.renderers[0].data_source.data.ratio[0][row * positions.length + column];
  const verdict = Number.isNaN(ratio) ? "not compared" : `${Number(ratio.toPrecision(3))} times the allowed error`;
  const span = covered(column);
  const tensors = [...document.querySelectorAll(".layer")[row].querySelectorAll("details")];
  const here = tensors.filter(({ dataset }) => +dataset.position >= span.first && +dataset.position < span.end);
  tensors.forEach((tensor) => (tensor.open = tensor === (here[0] ?? tensors[0])));
  const rows = here.length
    ? `This cell holds the worst row of ${here.map(({ dataset }) => dataset.tensor).join(", ")}.`
    : "The heads and values below are from other positions.";
  showLayer(row, `${name === "cache" ? "KV cache, " : ""}${span.name}: ${verdict}. ${rows}`);
  chooser.scrollIntoView({ block: "nearest" });
}

async function draw(name) {
  const [{ model: plot }] = await Bokeh.embed.embed_item(plots[name], name);
  if (name !== "attention") plot.on_event("tap", (event) => showCell(name, plot, event));
}

if (chooser) {
  chooser.addEventListener("change", () => showLayer(chooser.selectedIndex, ""));
  showLayer(chooser.selectedIndex, "");
}
Promise.all(Object.keys(plots).map(draw)).then(() => (document.body.dataset.drawn = "true"));
