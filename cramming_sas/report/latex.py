"""The table for a paper. It needs the booktabs and graphicx packages."""

from collections import defaultdict

from .columns import Cell, Column, TableOptions, build_columns, format_legend
from .rows import Row

ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be parsed as its options
}
# Unless they are asked for, these are shown only if the rows differ in them.
OPTIONAL_COLUMNS = "seeds", "device"
LEFT_ALIGNED_COLUMNS = "model", "device", "settings"

type BestValues = dict[tuple[object, int], str]  # as displayed, by comparison group and index within the cell


def format_latex(rows: list[Row], options: TableOptions) -> str:
    columns = build_columns(rows, options)
    if options.columns is None:
        columns = [c for c in columns if c.name not in OPTIONAL_COLUMNS or len({cell.text for cell in c.cells}) > 1]
    header = " & ".join(escape_latex(column.title) for column in columns)
    body = (" & ".join(cells) + r" \\" for cells in zip(*map(_format_column, columns), strict=True))
    alignments = "".join("l" if column.name in LEFT_ALIGNED_COLUMNS else "r" for column in columns)
    notes = [f"{_format_marks(mark)}{escape_latex(note)}." for mark, note in format_legend(rows, columns)]
    lines = [
        r"% Requires \usepackage{booktabs,graphicx}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
        *(r"\toprule", rf"{header} \\", r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
    ]
    return "\n".join(lines + ([r"\par\smallskip{\footnotesize\raggedright", *notes, r"\par}"] if notes else []))


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(ESCAPES))


def _format_marks(marks: str) -> str:
    return rf"\textsuperscript{{{marks}}}" if marks else ""


def _format_column(column: Column) -> list[str]:
    best_values = _find_best_values(column)
    if column.name == "settings":
        return [escape_latex(cell.text) for cell in column.cells]
    return [_format_cell(cell, best_values) + _format_marks(cell.marks) for cell in column.cells]


def _format_cell(cell: Cell, best_values: BestValues) -> str:
    if cell.is_empty:
        return "--"
    parts = []
    for index, number in enumerate(cell.numbers):
        text = "--" if number.value is None else number.format_value().replace("-", "$-$")
        if cell.can_be_best and best_values.get((cell.comparison_group, index)) == number.format_value():
            text = rf"\textbf{{{text}}}"
        parts.append(text + (rf"{{\scriptsize$\pm${number.format_deviation()}}}" if number.format_deviation() else ""))
    return "/".join(parts) or escape_latex(cell.text)


def _find_best_values(column: Column) -> BestValues:
    """Compare the displayed values among the cells measured on the same data. A lone value is not a best one."""
    peers = defaultdict(list)
    for cell in column.cells if column.best_sign else []:
        for index, number in enumerate(cell.numbers):
            if number.value is not None:
                peers[cell.comparison_group, index].append((cell.can_be_best, column.best_sign * number.value, number))
    return {
        key: max(entries, key=lambda entry: entry[:2])[2].format_value()
        for key, entries in peers.items()
        if len(entries) > 1
    }
