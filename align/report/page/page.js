const colours = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b"];
const style = getComputedStyle(document.documentElement);
const [quiet, line] = ["--quiet", "--line"].map((name) => style.getPropertyValue(name).trim());
const colourOf = (run) => colours[run % colours.length];
const several = document.querySelector(".key") !== null;

// Plotly reads tags in a name, and a name comes from a folder's.
const asText = (name) => name.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

function trace(series) {
  const colour = series.style === "points" && !several ? colours[1] : colourOf(series.run);
  const modes = { line: series.x.length > 1 ? "lines" : "markers", points: "lines+markers", cloud: "markers" };
  return {
    x: series.x,
    y: series.y,
    name: asText(series.name),
    mode: modes[series.style],
    opacity: series.style === "cloud" ? 0.65 : 1,
    line: { color: colour, width: series.style === "line" ? 1.8 : 1, dash: series.style === "line" ? "solid" : "dot" },
    marker: { color: colour, size: 7 },
  };
}

document.querySelectorAll(".key").forEach((key) => (key.style.background = colourOf(key.dataset.run)));
const boxes = document.querySelectorAll(".chart");
JSON.parse(document.getElementById("charts").textContent).forEach((chart, index) => {
  const axis = { gridcolor: line, zeroline: false, automargin: true };
  const diagonal = { type: "line", x0: 0.5, y0: 0.5, x1: 1, y1: 1, line: { color: quiet, width: 1, dash: "dash" } };
  const layout = {
    margin: { l: 44, r: 12, t: 24, b: 36 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: quiet, family: "system-ui, sans-serif", size: 11 },
    xaxis: { ...axis, title: { text: chart.x, standoff: 4 } },
    yaxis: axis,
    showlegend: chart.series.length > 1 && !several,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    shapes: chart.diagonal ? [diagonal] : [],
  };
  Plotly.newPlot(boxes[index], chart.series.map(trace), layout, { displayModeBar: false, responsive: true });
});
