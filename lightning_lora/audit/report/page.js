// This script adds the table of all rows to the audit's own page.

addTableBrowser(document.getElementById("rows"), data.rows, auditTableOptions());
