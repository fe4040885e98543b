BROWSER_TEST = go test -tags browser -vet=off -count=1 ./host/internal/web -plugin '$(CURDIR)/bin/belay-platform-cpu'

.PHONY: test-page screenshot

test-page: host ## Drive the page at / in Chromium, and leave pictures of it in bin/screenshots
	$(BROWSER_TEST) -run '^TestPage' -screenshots '$(CURDIR)/bin/screenshots'

screenshot: host ## Retake the README's picture of the page; it shows speeds, so it needs a quiet machine
	$(BROWSER_TEST) -v -run '^TestScreenshot$$' -screenshots '$(CURDIR)/docs'
