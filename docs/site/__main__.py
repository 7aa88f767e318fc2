import sys
from pathlib import Path

from docs.site.build import build

if not build(Path(__file__).parents[2], Path("build")):
    sys.exit("The site has the faults that are listed above.")
print("The site is in build/site. Open build/site/index.html.")
