//go:build browser

package web_test

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

const (
	markup = `<script>document.title = "ran"</script><img src=x onerror="document.title = 'ran'">`
	tour   = "<think>They want *knots*.</think>## Knots\nTie a **figure eight**, 八字结. See [the guide](https://example.com/knots).\n\n" +
		"1. Make a bight\n   - about `60 cm`\n2. Follow it back\n\n> Check your partner.\n\n" +
		"```go\nfunc tie(rope *Rope) error {\n\n\treturn rope.Loop(Figure8{Tail: 10 * Centimetre, Dressed: true})\n}\n```\n\n" +
		"| Knot | Strength |\n|---|--:|\n| Figure eight | 75% |\n| Bowline | 65% |"
)

// scriptedServer says tour for seed 1 and markup for seed 2. With any other it never ends.
func scriptedServer(t *testing.T, keys []string, wrap func(http.Handler) http.Handler) *apitest.Server {
	return apitest.Start(t, apitest.Options{
		Script: scripted.Script{StepTime: time.Millisecond, Replies: map[uint64][]int32{1: apitest.Say(tour), 2: apitest.Say(markup)}},
		Engine: host.Config{MaxModelLen: 1 << 17, KVCacheBytes: 1 << 14},
		API:    openai.Config{ReasoningParser: "qwen3", APIKeys: keys},
		Tune:   func(s *httptest.Server) { s.Config.Handler = wrap(s.Config.Handler) },
	})
}

// recordingChats sends the body of each chat request to bodies.
func recordingChats(bodies chan<- string) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				body, _ := io.ReadAll(r.Body)
				r.Body = io.NopCloser(bytes.NewReader(body))
				bodies <- string(body)
			}
			next.ServeHTTP(w, r)
		})
	}
}

func TestPageChats(t *testing.T) {
	bodies := make(chan string, 10)
	s := scriptedServer(t, nil, recordingChats(bodies))
	b := open(t, s.URL)
	b.await(`$("model").textContent === "tiny"`)
	b.picture("empty", "light")

	b.set("seed", 2)
	b.say("<b>Hi</b>")
	<-bodies
	assert.Equal(t, markup, b.text(".answer"))
	assert.Equal(t, "<b>Hi</b>", b.text(".user"))
	assert.Equal(t, "0,Belay", b.eval(`[document.querySelectorAll("#log :is(script, img, b)").length, document.title]`))

	b.click("#clear")
	b.set("seed", 1)
	b.set("max_tokens", 17)
	b.say("One")
	<-bodies
	assert.Contains(t, b.text(".reply footer"), "Cut off at the token limit · 17 tokens")
	b.set("max_tokens", 1000)
	b.set("temperature", 0)
	b.keys("#system", "Be brief.")
	b.say("Which knot?")
	assert.JSONEq(t, `{"temperature":0,"max_tokens":1000,"seed":1,"stream":true,"stream_options":{"include_usage":true,"continuous_usage_stats":true},
		"messages":[{"role":"system","content":"Be brief."},{"role":"user","content":"One"},{"role":"assistant","content":""},{"role":"user","content":"Which knot?"}]}`, <-bodies)
	assert.Equal(t, "They want knots.", b.text("details:not([open], [hidden]) > div"))
	assert.Equal(t, "Tie a figure eight, 八字结. See the guide.", b.text(".answer > p"))
	b.picture("desktop", "light")
	b.click(".reply:last-child summary")
	b.picture("dark", "dark")

	b.do(chromedp.EmulateViewport(360, 740))
	assert.Equal(t, "360,0", b.eval(`[document.documentElement.scrollWidth, $("scroller").scrollWidth - $("scroller").clientWidth]`))
	b.picture("phone", "light")
	b.click("#panel")
	assert.Equal(t, "true,false", b.eval(`[$("rate").checkVisibility(), $("prompt").checkVisibility()]`))
	b.picture("phone-panel", "dark")
}

func TestPageStopsAReplyAndKeepsARefusedMessage(t *testing.T) {
	s := scriptedServer(t, nil, recordingChats(make(chan string, 10)))
	b := open(t, s.URL)
	for _, stop := range []func(){func() { b.click("#stop") }, func() { b.keys("#prompt", kb.Escape) }} {
		b.keys("#prompt", "Go on")
		b.enter()
		b.await(last(".answer") + `.textContent && $("queue").textContent.includes("1 + 0") && parseFloat(` + last("#rate b") + `.textContent) > 0`)
		stop()
		b.await(`$("stop").hidden && $("queue").textContent.includes("0 + 0")`)
		assert.Contains(t, b.text(".reply footer"), "Stopped")
		assert.NotEmpty(t, b.text(".answer"))
		assert.Zero(t, s.Engine.Stats().Running)
	}

	b.set("max_tokens", 1<<20)
	b.say("Too much")
	assert.Contains(t, b.text("#error"), "131072")
	assert.Equal(t, "Too much,4", b.eval(`[$("prompt").value, $("log").children.length]`))
}

func TestPageSendsOnlyOnAPlainEnter(t *testing.T) {
	bodies := make(chan string, 10)
	b := open(t, scriptedServer(t, nil, recordingChats(bodies)).URL)
	b.set("seed", 2)
	b.keys("#prompt", "a")
	b.do(chromedp.KeyEvent(kb.Enter, chromedp.KeyModifiers(chromedp.ModifierShift)))
	_, err := chromedp.Call(b.ctx, input.ImeSetComposition, input.ImeSetCompositionParams{Text: "nihao", SelectionStart: 5, SelectionEnd: 5})
	require.NoError(t, err)
	_, err = chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "rawKeyDown", Key: "Enter"})
	require.NoError(t, err)
	_, err = chromedp.Call(b.ctx, input.InsertText, input.InsertTextParams{Text: "你好"})
	require.NoError(t, err)
	require.Empty(t, b.text("#log"))
	b.say("")
	assert.Contains(t, <-bodies, `"content":"a\n你好"`)
}

func TestPageAsksForTheKeyBehindAPathPrefix(t *testing.T) {
	s := scriptedServer(t, []string{"sécret"}, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			path, ok := strings.CutPrefix(r.URL.Path, "/llm")
			assert.True(t, ok, "%s is outside the prefix", r.URL.Path)
			r.URL.Path = "/" + strings.TrimPrefix(path, "/")
			next.ServeHTTP(w, r)
		})
	})
	b := open(t, s.URL+"/llm")
	b.await(`$("login").open && $("refused").hidden`)
	b.keys("#key", "wrong")
	b.enter()
	b.await(`$("login").open && !$("refused").hidden`)
	assert.Empty(t, b.text("#model"))
	b.picture("key", "light")
	b.keys("#key", "sécret")
	b.enter()
	b.await(`$("status").textContent === "Live"`)

	b.do(chromedp.Navigate(s.URL + "/llm/"))
	b.set("seed", 2)
	b.say("Hi")
	assert.Equal(t, markup, b.text(".answer"))
}

func TestPageSaysThatADeviceIsSimulated(t *testing.T) {
	b := open(t, scriptedServer(t, nil, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/web/engine" {
				next.ServeHTTP(w, r)
				return
			}
			_, _ = io.WriteString(w, `{"model":"m","platform":"p","device":"Chip","devices":2,"simulated":true,"context":4096,
				"output_tokens":0,"running":3,"waiting":4,"kv_usage":0.25,"restarts":0}`)
		})
	}).URL)
	b.await(`$("simulated").checkVisibility() && $("caveat").checkVisibility()`)
	assert.Equal(t, []string{"2 × Chip", "3 + 4", "25%"}, []string{b.text("#device"), b.text("#queue b"), b.text("#kv b")})
	b.picture("simulated", "dark")
}

func TestPageCountsTheRestartOfAKilledPlugin(t *testing.T) {
	s := serveOnCPU(t, fixture.Load(t, "llama").Dir)
	b := open(t, s.URL)
	b.await(`$("restarts").textContent === "0"`)
	assert.Equal(t, "false", b.eval(`$("simulated").checkVisibility()`))
	process, err := os.FindProcess(s.Engine.Stats().PluginPID)
	require.NoError(t, err)
	require.NoError(t, process.Kill())
	b.await(`$("restarts").textContent === "1"`)

	b.set("max_tokens", 1)
	b.say("Still there?")
	assert.Contains(t, b.text(".reply footer"), "1 token")
}

// TestScreenshot takes the README's picture. `make screenshot` runs it.
func TestScreenshot(t *testing.T) {
	if *screenshots == "" {
		t.Skip("needs -screenshots")
	}
	b := open(t, serveOnCPU(t, "HuggingFaceTB/SmolLM2-135M-Instruct").URL)
	b.await(`$("status").textContent === "Live"`)
	b.set("temperature", 0)
	// The reply fits the window, and lasts long enough for the chart to show a whole second of it.
	b.say("Write a Python function that checks for a palindrome.")
	b.await(last("#rate b") + `.textContent === "0" && $("queue").textContent.includes("0 + 0")`)
	require.Empty(t, b.text("#error"))
	t.Log(b.text(".reply footer"))
	b.picture("page", "light")
}

func TestPageSaysWhyAPoolingModelHasNoChat(t *testing.T) {
	b := open(t, apitest.Start(t, apitest.Options{Engine: host.Config{Runner: "pooling"}}).URL)
	b.await(`$("composer").hidden && $("status").textContent === "Live"`)
	assert.Contains(t, b.text("#refusal"), "There is no chat, as this model embeds texts")
	b.picture("pooling", "light")
}
