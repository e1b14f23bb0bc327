"""Draw ``examples/report.pdf``. The orchard and its figures are invented."""

from pathlib import Path

from reportlab.graphics.charts.barcharts import VerticalBarChart
from reportlab.graphics.shapes import Drawing
from reportlab.lib import colors
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Paragraph, SimpleDocTemplate, Spacer, Table

REVENUE = {"Apples": (412, 468), "Pears": (186, 174), "Cherries": (95, 131), "Cider": (240, 305)}


def main() -> None:
    styles = getSampleStyleSheet()
    body = styles["BodyText"].clone("Body", fontSize=13, leading=19)
    totals = [sum(year) for year in zip(*REVENUE.values(), strict=True)]
    rows = [["Product", "Last year", "This year"], *([name, *years] for name, years in REVENUE.items())]
    table = Table([*rows, ["Total", *totals]], colWidths=[150, 100, 100], rowHeights=24)
    table.setStyle(
        [
            ("FONTSIZE", (0, 0), (-1, -1), 12),
            ("ALIGN", (1, 0), (-1, -1), "RIGHT"),
            ("BACKGROUND", (0, 0), (-1, 0), colors.lightgrey),
            ("LINEABOVE", (0, -1), (-1, -1), 1, colors.black),
        ]
    )
    chart = VerticalBarChart()
    chart.x, chart.y, chart.width, chart.height = 50, 25, 360, 170
    chart.data = list(zip(*REVENUE.values(), strict=True))
    chart.categoryAxis.categoryNames = list(REVENUE)
    chart.valueAxis.valueMin = 0
    chart.bars[0].fillColor, chart.bars[1].fillColor = colors.lightsteelblue, colors.steelblue

    path = Path(__file__).parents[1] / "examples" / "report.pdf"
    SimpleDocTemplate(str(path), pagesize=A4, title="Example Orchard", author="UltraVBERT", invariant=True).build(
        [
            Paragraph("Example Orchard: annual report", styles["Title"]),
            Paragraph(
                "The harvest began in September and lasted six weeks. A late frost damaged the pears, but the new "
                "press let us sell more cider than ever. The table reports revenue in thousands of euros.",
                body,
            ),
            Spacer(0, 20),
            table,
            Spacer(0, 20),
            Drawing(450, 210, chart),
            Paragraph("Next year we will plant two hundred walnut trees beside the river.", body),
        ]
    )


if __name__ == "__main__":
    main()
