// Filter each list of tested sums as the reader types. Without scripts, the whole list is shown.
for (const form of document.querySelectorAll(".lookup form")) {
  const rows = [...form.parentElement.querySelectorAll("tbody tr")];
  const filter = () => {
    const wanted = form.sum.value.replace(/[\s=]/g, "");
    for (const row of rows) {
      row.hidden = !row.dataset.sum.includes(wanted) || (form.failed.checked && !row.classList.contains("failed"));
    }
    const shown = rows.filter((row) => !row.hidden).length;
    form.count.value = shown ? `${shown} of ${rows.length} rows` : "No tested sum matches.";
  };
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
  filter();
}
