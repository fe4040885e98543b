//go:build browser

package web_test

import (
	"context"
	"flag"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
)

var (
	cpuPlugin   = flag.String("plugin", "", "the belay-platform-cpu program")
	screenshots = flag.String("screenshots", "", "a folder for pictures of the page")
)

// tab is a page in a headless Chromium, which lasts as long as the test.
type tab struct {
	t   *testing.T
	ctx context.Context
}

// open loads url. The test fails if the page throws, or breaks its policy.
func open(t *testing.T, url string) tab {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.DisableGPU,
		chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-domain-reliability", true), chromedp.Flag("disable-quic", true),
		chromedp.Flag("no-proxy-server", true), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.StartTimeout(time.Minute))
	ctx, stopBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	messages, read := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(read)
		for message, err := range messages {
			if err != nil {
				return
			}
			assert.Contains(t, message.Text, "the server responded with a status of 4", "only refusals may reach the console")
		}
	}()
	t.Cleanup(func() { closeTab(); stopBrowser(); <-read })
	b := tab{t, ctx}
	b.do(chromedp.EmulateViewport(1100, 760), chromedp.Navigate(url))
	return b
}

// serveOnCPU serves a model with the real CPU plugin.
func serveOnCPU(t *testing.T, model string) *apitest.Server {
	require.NotEmpty(t, *cpuPlugin, "-plugin must name belay-platform-cpu")
	cfg := host.Config{Model: model, Device: "cpu"}
	cfg.Plugins.CPUCommand = []string{*cpuPlugin}
	engine, err := host.New(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, engine.Close()) })
	handler, err := openai.NewHandler(engine, openai.Config{Root: model})
	require.NoError(t, err)
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return &apitest.Server{Server: server, Engine: engine}
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	require.NoError(b.t, chromedp.Do(ctx, steps...))
}

// eval returns the value of a JavaScript expression, as a string.
func (b tab) eval(expression string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	require.NoError(b.t, err, expression)
	return value
}

// await waits until a JavaScript expression is true.
func (b tab) await(condition string) {
	b.t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); b.eval("!!("+condition+")") != "true"; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.t.Fatalf("%s never held. The page says:\n%s", condition, b.eval("document.body.innerText"))
		}
	}
}

// last is an expression for the last element that a selector matches.
func last(selector string) string {
	return fmt.Sprintf("[...document.querySelectorAll(%q)].at(-1)", selector)
}

func (b tab) text(selector string) string { return b.eval(last(selector) + ".textContent") }

func (b tab) click(selector string) { b.do(chromedp.Click(chromedp.CSS(selector))) }

func (b tab) keys(selector, keys string) {
	b.do(chromedp.Focus(chromedp.CSS(selector)), chromedp.KeyEvent(keys))
}

// enter presses Enter. chromedp's own sends the new line apart from the key, so that a page cannot cancel it.
func (b tab) enter() {
	_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "keyDown", Key: "Enter", Text: "\r"})
	require.NoError(b.t, err)
}

// set fills in a sampling setting.
func (b tab) set(name string, value int) {
	b.eval(fmt.Sprintf(`$("settings").elements[%q].value = %q`, name, strconv.Itoa(value)))
}

// say sends a message from the keyboard, and waits for the end of the reply.
func (b tab) say(text string) {
	b.keys("#prompt", text)
	b.enter()
	b.await(`$("stop").hidden`)
}

// picture saves a screenshot in a colour scheme, if -screenshots asks for them.
func (b tab) picture(name, scheme string) {
	if *screenshots == "" {
		return
	}
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(b.t, err)
	png, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
	require.NoError(b.t, err)
	require.NoError(b.t, os.MkdirAll(*screenshots, 0o755))
	require.NoError(b.t, os.WriteFile(filepath.Join(*screenshots, name+".png"), png, 0o644))
}
