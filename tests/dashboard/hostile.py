"""Names that would run, style or break a page that took them for markup."""

ADMIN_KEY, PLAIN_KEY = "admin-secret", "plain-secret"

DEPLOYMENT = '<img src=x onerror="alert(1)" class=planted>'
MODEL = "</option></select><script class=planted>alert(2)</script>"
TENANT = "\"'><svg class=planted onload=alert(3)>"
JOB = "<style class=planted>*{display:none}</style>&amp;${alert(4)}\u202e" + "W" * 400
