// Draws the plots, and shows the layer of the cell that was clicked.
const { plots, positions } = JSON.parse(document.getElementById("data").textContent);
const chooser = document.getElementById("layer");
const cell = document.getElementById("cell");

function showLayer(row, note) {
  chooser.selectedIndex = row;
  cell.textContent = note;
  document.querySelectorAll(".layer").forEach((panel, n) => (panel.hidden = n !== row));
}

function showCell(plot, { x, y }) {
  const [row, column] = [Math.floor(y), Math.floor(x)];
  if (!(row >= 0 && row < chooser.length && column >= 0 && column < positions.length)) return;
  const ratio = plot.renderers[0].data_source.data.ratio[0][row * positions.length + column];
  const verdict = Number.isNaN(ratio) ? "not compared" : `${Number(ratio.toPrecision(3))} times the allowance`;
  showLayer(row, `position ${positions[column]}: ${verdict}`);
  chooser.scrollIntoView({ block: "nearest" });
}

async function draw(name) {
  const [{ model: plot }] = await Bokeh.embed.embed_item(plots[name], name);
  if (name !== "attention") plot.on_event("tap", (event) => showCell(plot, event));
}

if (chooser) {
  chooser.addEventListener("change", () => showLayer(chooser.selectedIndex, ""));
  showLayer(chooser.selectedIndex, "");
}
Promise.all(Object.keys(plots).map(draw)).then(() => (document.body.dataset.drawn = "true"));
