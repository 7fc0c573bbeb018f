"""What the HTML reports have in common: the frame of a page, its style sheet, and a table that can be searched.

A report is one file that loads nothing from elsewhere. Its template shows the main results without a script, and its
script shows the rows, which are embedded as JSON. Users' text reaches the page only through the template's escaping or
as a text node, so it never becomes markup.
"""
