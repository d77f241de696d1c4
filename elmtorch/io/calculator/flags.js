// The row flags of elmtorch/shift/check.py, for one row. tests/io/test_calculator.py compares the two.
"use strict";

// Formats a number as Python's "g" does.
function formatGeneral(value) {
  const [mantissa, exponent] = value.toExponential(5).split("e").map(Number);
  if (exponent >= -4 && exponent < 6) return String(Number(value.toPrecision(6)));
  return `${mantissa}e${exponent < 0 ? "-" : "+"}${String(Math.abs(exponent)).padStart(2, "0")}`;
}

// As Profile.find_outlying_cells. Returns null for a value within the training values.
// A statistic that the model lacks is undefined, which compares as NaN does.
function describeOutlyingCell(field, value) {
  const { minimum, maximum, minMagnitude } = field;
  if (Number.isNaN(value)) return field.wasComplete ? { isMissing: true } : null;
  const isOutlying = value < minimum || value > maximum || (Math.abs(value) < minMagnitude && value !== 0);
  if (!(isOutlying && minimum < maximum)) return null;
  const linearDistance = Math.max(minimum - value, value - maximum) / (maximum - minimum);
  const logWidth = Math.log(Math.max(-minimum, maximum) / minMagnitude);
  const logDistance = Math.log(minMagnitude / Math.abs(value)) / logWidth;
  const hasLogScale = Number.isFinite(logDistance) && !(minimum < 0 && maximum > 0);
  return {
    distance: Math.max(linearDistance, hasLogScale ? logDistance : 0),
    isNovel: (value <= 0 && minimum >= 0) || (field.isDiscrete && linearDistance > 0),
  };
}

// As mask_categories: a category has no range, and an unlisted one counts as missing.
function maskCategory({ field, value, unlistedLabel }) {
  if (unlistedLabel) return NaN;
  return field.type === "category" && !Number.isNaN(value) ? 0 : value;
}

// cells holds a {field, value, unlistedLabel} for each field; unlistedLabel is set for an unlisted category.
function listFlags(form, cells) {
  const categoryFlags = cells
    .filter((cell) => cell.unlistedLabel)
    .map(({ field, unlistedLabel }) => {
      const reason = field.pooledCode === null ? "unseen category" : "rare or unseen category";
      return `${reason} '${unlistedLabel}' in ${field.quotedName}`;
    });
  if (cells.every((cell) => Number.isNaN(cell.value))) return categoryFlags;

  const checkedCells = cells.map((cell) => ({
    ...cell,
    ...describeOutlyingCell(cell.field, maskCategory(cell)),
  }));
  const flagsNovel = checkedCells.filter((cell) => cell.isNovel).length > form.maxNovelCount;
  const flagsMissing = checkedCells.filter((cell) => cell.isMissing).length > form.maxMissingCount;
  const flaggedCells = checkedCells.filter(
    (cell) => cell.distance > form.maxDistance || (flagsNovel && cell.isNovel) || (flagsMissing && cell.isMissing),
  );
  const valueFlags = flaggedCells
    .slice(0, form.maxListedColumns)
    .filter((cell) => !cell.unlistedLabel)
    .map(({ field, value, isMissing }) =>
      isMissing
        ? `no value in ${field.quotedName}, which was complete in training`
        : `${formatGeneral(value)} in ${field.quotedName} is far from the training values`,
    );
  const unlistedCount = flaggedCells.length - form.maxListedColumns;
  return [...categoryFlags, ...valueFlags, ...(unlistedCount > 0 ? [`and ${unlistedCount} more column(s)`] : [])];
}
