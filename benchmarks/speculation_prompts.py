"""The prompts of `speculation.py`, two for each task. A model wrote them, as fiction."""

LETTER = """\
Dear residents of Alder Court,

The water supply to the building will be turned off on Tuesday from eight in the morning until \
about four in the afternoon, while the old pump in the basement is replaced. Please fill a few \
bottles on the evening before, and do not start a washing machine or a dishwasher that morning. \
The lift will be reserved for the plumbers during the first hour, so allow some extra time if you \
leave for work then. When the supply comes back, the water may be cloudy for several minutes. Let \
the cold tap in your kitchen run until it is clear. If you are away on Tuesday and we need to \
enter your flat, the caretaker will telephone you first. We are sorry for the trouble, and we \
expect that the pressure on the upper floors will be much better afterwards.

With best wishes,
The management"""

REPORT = """\
The town council of Marlow Bridge voted on Monday to reopen the ferry across the river Tane, which \
closed in 2011 when its landing stage was damaged by a flood. The new boat will be electric, and \
will carry forty passengers and twelve bicycles. It will cross every twenty minutes from six in \
the morning until ten at night. The council expects the project to cost 2.4 million pounds, of \
which the county will pay half. Supporters say that the ferry will save pupils from the east bank \
a bus journey of forty minutes, and will bring customers to the shops on Quay Street. Opponents \
argued that a footbridge would be cheaper over thirty years, and that the ferry cannot run when \
the river is high, which happened on nineteen days last winter. The mayor, Helen Okafor, said \
that a bridge would take a decade to approve. Work on the landing stage begins in March, and the \
first crossing is planned for the following spring."""

MINUTES = """\
The engineering team met to review last week's outage of the booking service. At 14:05 on \
Thursday a change to the configuration lowered the limit on database connections from 200 to 20. \
Requests began to queue, and within ten minutes most customers saw an error page. The alert went \
to an engineer who had left the company, so nobody noticed until the support desk reported a rise \
in calls at 14:40. The change was rolled back at 14:55 and the service recovered at once. About \
3,100 bookings failed, and no data was lost. The team agreed that configuration changes will be \
reviewed like code, that the list of engineers on call will be checked every month, and that the \
service will show a clear message when the database is busy. Priya will lead the work and will \
report in two weeks."""

PYTHON = '''\
def summarise_orders(data, minimum=0):
    """Return the number of orders and the total spent by each customer."""
    totals = {}
    counts = {}
    for order in data:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"].strip().lower()
        price = sum(item["price"] * item["quantity"] for item in order["items"])
        if price < minimum:
            continue
        totals[customer] = totals.get(customer, 0) + price
        counts[customer] = counts.get(customer, 0) + 1
    if not totals:
        raise ValueError(f"none of the {len(data)} orders is large enough")
    ranked = sorted(totals, key=totals.get, reverse=True)
    return [(name, counts[name], round(totals[name], 2)) for name in ranked]'''

JAVASCRIPT = """\
function renderTable(rows, columns) {
  var table = document.createElement("table");
  var header = table.createTHead().insertRow();
  for (var column of columns) {
    header.insertCell().textContent = column.title;
  }
  var body = table.createTBody();
  for (var row of rows) {
    var line = body.insertRow();
    for (var column of columns) {
      var cell = line.insertCell();
      cell.textContent = column.format ? column.format(row[column.key]) : row[column.key];
      cell.className = column.numeric ? "number" : "text";
    }
  }
  return table;
}"""

STAFF = """\
Maria Lindqvist is a structural engineer in Gothenburg, and her address is maria.l@example.com. \
Tomasz Wrobel works as a pastry chef in Krakow; write to him at t.wrobel@example.org. Our contact \
in Nairobi is Grace Wanjiru, a veterinary surgeon (grace.wanjiru@example.net). Kenji Nakamura, a \
piano tuner from Sapporo, answers at kenji@example.com."""

ORDER = """\
Hello, this is Daniel Ferreira from the Harbour View Hotel. We would like 24 white bath towels at \
6.50 each, 12 cotton pillow cases at 3.20 each, 6 electric kettles at 18.00 each and 40 wooden \
coat hangers at 0.90 each."""

TASKS = {
    "editing text": [
        f"Rewrite this letter word for word, but change Tuesday to Friday.\n\n{LETTER}",
        "Copy this text exactly, and correct only its spelling mistakes.\n\n"
        + REPORT.replace("damaged", "damadged").replace("journey", "jurney"),
    ],
    "editing code": [
        f"Rename the argument `data` to `orders`. Give the whole function.\n\n```\n{PYTHON}\n```",
        f"Replace every `var` with `const`. Give the whole function.\n\n```\n{JAVASCRIPT}\n```",
    ],
    "free text": [
        "Write a story about a lighthouse keeper who receives an unexpected visitor.",
        "Explain to a curious adult why the sea is salty while most lakes are not.",
    ],
    "summaries": [
        f"Summarise this report in one paragraph.\n\n{REPORT}",
        f"Summarise these minutes for a manager who was not there.\n\n{MINUTES}",
    ],
    "JSON extraction": [
        f"List the people as JSON, with the keys name, job, city and email.\n\n{STAFF}",
        f"List the items as JSON, with the keys product, quantity and unit_price.\n\n{ORDER}",
    ],
}
