//go:build browser

package web_test

import (
	"encoding/base64"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// hand gives the page a file by a "paste" or a "drop". bytes is an expression for its content.
func (b tab) hand(event, name, kind, bytes string) {
	b.eval(`(() => { const data = new DataTransfer(); data.items.add(new File([` + bytes + `], "` + name + `", { type: "` + kind + `" }));
		$("prompt").dispatchEvent(new (` + map[string]string{"paste": "ClipboardEvent", "drop": "DragEvent"}[event] + `)("` + event + `",
			{ bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data })) })()`)
}

func TestPageSendsImages(t *testing.T) {
	bodies := make(chan string, 10)
	b := open(t, apitest.Start(t, apitest.Options{
		Script: scripted.Script{Replies: map[uint64][]int32{1: apitest.Say("A house with a red roof, and a green sign.")}},
		Engine: host.Config{MaxModelLen: 4096, Images: host.ImageConfig{MaxPerPrompt: 2}},
		Tune:   func(s *httptest.Server) { s.Config.Handler = recordingChats(bodies)(s.Config.Handler) },
	}.WithImages()).URL)
	b.await(`!$("attach").hidden`)
	b.set("seed", 1)
	attached := func(n string) { b.await(`!filesInReading && $("attached").children.length === ` + n) }
	house, err := filepath.Abs("../../../testdata/smolvlm/house.jpg")
	require.NoError(t, err)
	file, err := os.ReadFile("../../../testdata/smolvlm/sign.png")
	require.NoError(t, err)
	encoded := base64.StdEncoding.EncodeToString(file)
	sign := `Uint8Array.from(atob("` + encoded + `"), (c) => c.charCodeAt(0))`

	b.do(chromedp.SetUploadFiles(chromedp.CSS("#files"), []string{house}))
	attached("1")
	b.hand("paste", "sign.png", "image/png", sign)
	attached("2")
	b.hand("drop", "notes.txt", "text/plain", `"hello"`)
	b.await(`$("error").textContent.includes("notes.txt cannot be read as an image")`)
	b.hand("drop", "padded.png", "image/png", sign+", new Uint8Array(3 << 20)")
	attached("3")

	b.say("What do you see?")
	parts := gjson.Get(<-bodies, "messages.0.content")
	assert.Equal(t, `["image_url","image_url","image_url","text"]`, parts.Get("#.type").Raw)
	assert.Equal(t, "data:image/png;base64,"+encoded, parts.Get("1.image_url.url").Str)
	assert.Regexp(t, "^data:image/jpeg;", parts.Get("2.image_url.url").Str, "a large file is encoded anew")
	assert.Contains(t, b.text("#error"), "at most 2")
	attached("3") // The refused message has come back whole.

	b.click("#attached button:last-child")
	attached("2")
	b.enter()
	b.await(`$("stop").hidden && $("log").querySelectorAll(".user img").length === 2`)
	assert.Equal(t, "A house with a red roof, and a green sign.", b.text(".answer"))
	b.hand("paste", "sign.png", "image/png", sign)
	attached("1")
	b.picture("images", "light")
}

func TestPageOffersNoImagesToATextModel(t *testing.T) {
	b := open(t, scriptedServer(t, nil, func(h http.Handler) http.Handler { return h }).URL)
	b.await(`$("model").textContent === "tiny"`)
	assert.Equal(t, "true", b.eval(`$("attach").hidden`))
	b.hand("drop", "a.png", "image/png", `"a"`)
	assert.Equal(t, "This model takes no images.", b.text("#error"))
}
