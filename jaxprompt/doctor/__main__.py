import sys

from jaxprompt.doctor.report import examine

sys.exit(0 if examine() else 1)
