const headings = [...document.querySelectorAll("th")];
headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const body = document.querySelector("tbody");
  const keyed = [...body.rows].map(row => {
    const cell = row.cells[column];
    const key = "value" in cell.dataset ? Number(cell.dataset.value.replace("inf", "Infinity")) : cell.textContent;
    return { row, key, missing: key === "" || Number.isNaN(key) };
  });
  // What is missing stays last in both directions.
  keyed.sort((a, b) => a.missing - b.missing || sign * ((a.key > b.key) - (a.key < b.key)));
  body.append(...keyed.map(one => one.row));
  headings.forEach(other => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}));
