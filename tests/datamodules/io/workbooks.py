"""Building small workbooks."""

import io
from zipfile import ZipFile

import openpyxl


def saved(book, edit=lambda xml: xml):
    plain, edited = io.BytesIO(), io.BytesIO()
    book.save(plain)
    with ZipFile(plain) as old, ZipFile(edited, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name).decode()))
    return edited.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    book.active.title = "My rows"
    for row in rows:
        book.active.append(row)
    return book
