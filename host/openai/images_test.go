package openai_test

import (
	"bytes"
	"encoding/base64"
	"image"
	"image/png"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
)

// blank returns a PNG that is so many tokens wide and high.
func blank(t *testing.T, across, down int) []byte {
	var file bytes.Buffer
	require.NoError(t, png.Encode(&file, image.NewGray(image.Rect(0, 0, across*apitest.ImageTokenSide, down*apitest.ImageTokenSide))))
	return file.Bytes()
}

func dataURL(file []byte) string {
	return "data:image/png;base64," + base64.StdEncoding.EncodeToString(file)
}

func imagePart(url string) string { return `{"type":"image_url","image_url":{"url":"` + url + `"}}` }

// showing returns a chat request's fields, in which the user sends some parts.
func showing(parts ...string) string {
	return `"max_tokens":1,"messages":[{"role":"user","content":[` + strings.Join(parts, ",") + `]}]`
}

// promptOf returns the text of a chat's prompt, with # for each placeholder token.
func promptOf(t *testing.T, s *apitest.Server, fields string) string {
	var text strings.Builder
	for _, id := range s.Post(t, "/v1/chat/completions", `{"return_token_ids":true,`+fields+`}`).Get("prompt_token_ids").Array() {
		if id.Int() == apitest.ImageToken {
			text.WriteString("#")
		} else if id.Int() > apitest.EOS {
			text.Write(s.Engine.TokenBytes(int32(id.Int())))
		}
	}
	return text.String()
}

func TestEveryAPIGivesTheModelTheSameImage(t *testing.T) {
	s := apitest.Start(t, apitest.Options{}.WithImages())
	file := blank(t, 3, 2)
	chat, input := imagePart(dataURL(file)), `{"type":"input_image","detail":"auto","image_url":"`+dataURL(file)+`"}`
	block := `{"type":"image","source":{"type":"base64","media_type":"image/png","data":"` + base64.StdEncoding.EncodeToString(file) + `"}}`
	const text = `{"type":"text","text":"a"}`
	require.Equal(t, "user:[######]aassistant:", promptOf(t, s, showing(chat, text)))
	const tokens = 27 // Those 24 characters, and three special tokens.

	assert.EqualValues(t, tokens, s.Post(t, "/tokenize", "{"+showing(chat, text)+"}").Get("count").Int())
	assert.EqualValues(t, tokens, s.Post(t, "/v1/messages/count_tokens", "{"+showing(block, text)+"}").Get("input_tokens").Int())
	for route, fields := range map[string]string{
		"/v1/responses": `"input":[{"role":"user","content":[` + input + `,` + text + `]}]`,
		"/v1/messages":  showing(`{"type":"image","source":{"type":"url","url":"`+dataURL(file)+`"}}`, text),
	} {
		assert.EqualValues(t, tokens, s.Post(t, route, `{"cache_salt":"`+route+`","max_output_tokens":1,`+fields+`}`).Get("usage.input_tokens").Int(), route)
	}
	// The role "tool" is as long as "user".
	for route, fields := range map[string]string{
		"/v1/responses": `"input":[{"type":"function_call_output","call_id":"1","output":[` + input + `,` + text + `]}]`,
		"/v1/messages":  showing(`{"type":"tool_result","tool_use_id":"1","content":[` + block + `,` + text + `]}`),
	} {
		assert.EqualValues(t, tokens, s.Post(t, route, `{"cache_salt":"tool`+route+`","max_output_tokens":1,`+fields+`}`).Get("usage.input_tokens").Int(), route)
	}

	first := s.Post(t, "/v1/responses", `{"max_output_tokens":1,"input":[{"role":"user","content":[`+input+`]}]}`)
	assert.NotContains(t, first.Body, "base64")
	next := s.Post(t, "/v1/responses", `{"max_output_tokens":1,"input":"b","previous_response_id":"`+first.Get("id").Str+`"}`)
	assert.EqualValues(t, 16, next.Get("usage.input_tokens_details.cached_tokens").Int(), "the stored image is in the prompt again")
}

func TestOnlyTheTemplateWritesAPlaceholder(t *testing.T) {
	s := apitest.Start(t, apitest.Options{}.WithImages())
	wide, spelled := imagePart(dataURL(blank(t, 2, 1))), `"<|image_pad|>"`
	assert.Equal(t, "user:<|image_pad|>[##]a\nb[#]assistant:", promptOf(t, s, showing(spelled, wide, `"a"`, `"b"`, imagePart(dataURL(blank(t, 1, 1))))))
	assert.Equal(t, "user:plainassistant:", promptOf(t, s, `"max_tokens":1,"messages":[{"role":"user","content":"plain"}]`), "this template reads only lists")

	o := apitest.Options{Engine: host.Config{AllowSpecialTokensInMessages: true}}.WithImages()
	refusedChat(t, apitest.Start(t, o), showing(spelled, wide), "has 1 images, but its text has the placeholder <|image_pad|> 2 times")
}

func refusedChat(t *testing.T, s *apitest.Server, fields, want string) {
	t.Helper()
	r := s.Do(t, http.MethodPost, "/v1/chat/completions", "{"+fields+"}")
	assert.Equal(t, http.StatusBadRequest, r.Status, want)
	assert.Contains(t, r.Get("error.message").Str, want)
	assert.Less(t, len(r.Body), 600, "an error does not repeat the image")
}

func TestABadImageIsRefusedByName(t *testing.T) {
	o := apitest.Options{Engine: host.Config{Images: host.ImageConfig{MaxPerPrompt: 2}}}
	s := apitest.Start(t, o.WithImages())
	good, cut := imagePart(dataURL(blank(t, 1, 1))), func(file []byte) string { return imagePart(dataURL(file[:45])) }
	for want, fields := range map[string]string{
		"has 3 images, but --limit-mm-per-prompt allows at most 2": showing(good, good, good),
		"image 2 cannot be used: its format is BMP":                showing(good, imagePart(dataURL([]byte("BM"+strings.Repeat("x", 9999))))),
		"image 1 cannot be used: this PNG file":                    showing(cut(blank(t, 1, 1))),
		"has 84, of which images take 64":                          showing(cut(blank(t, 8, 8))), // It was never decoded.
		"must begin with data:":                                    showing(imagePart(strings.Repeat("QUJD", 9999))),
		"needs --allowed-local-media-path":                         showing(imagePart("file://" + t.TempDir() + "/a.png")),
		"is not in --allowed-media-domains":                        showing(imagePart(s.URL + "/health")),
		"image_url.url is missing":                                 showing(`{"type":"image_url","image_url":{}}`),
		"file_id is not supported":                                 showing(`{"type":"input_image","file_id":"f"}`),
		`is "video_url", but`:                                      showing(`{"type":"video_url"}`),
		`is "input_audio", but`:                                    showing(`{"type":"input_audio"}`),
		"the placeholder <|image_pad|> 0 times":                    `"messages":[{"role":"system","content":[` + good + `]}]`,
		"would cut through image 1, which is tokens 7 to 10":       showing(imagePart(dataURL(blank(t, 2, 2)))) + `,"truncate_prompt_tokens":15`,
	} {
		refusedChat(t, s, fields, want)
	}
}

func TestTruncationDropsWholeImages(t *testing.T) {
	s := apitest.Start(t, apitest.Options{}.WithImages())
	fields := showing(imagePart(dataURL(blank(t, 3, 1))), imagePart(dataURL(blank(t, 2, 1))))
	assert.Equal(t, "[##]assistant:", promptOf(t, s, fields+`,"truncate_prompt_tokens":16`))
	assert.Equal(t, "user:[###]", promptOf(t, s, fields+`,"truncate_prompt_tokens":11,"truncation_side":"right"`))
}

func TestPixelsCountAgainstTheBudget(t *testing.T) {
	o := apitest.Options{Engine: host.Config{MaxModelLen: 4096}, API: openai.Config{MaxRequestMemory: 1 << 20}}
	s := apitest.Start(t, o.WithImages())
	refusedChat(t, s, showing(imagePart(dataURL(blank(t, 20, 20)))), "with the pixels of image 1 it needs more than 0.5 MiB")
}

func TestAllowedSourcesAreRead(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "a.png"), blank(t, 2, 1), 0o600))
	files := httptest.NewServer(http.FileServer(http.Dir(dir)))
	defer files.Close()
	o := apitest.Options{Engine: host.Config{Images: host.ImageConfig{AllowedDomains: []string{files.Listener.Addr().String()}, AllowedPath: dir}}}
	s := apitest.Start(t, o.WithImages())
	assert.Equal(t, "user:[##][##]assistant:", promptOf(t, s, showing(imagePart(files.URL+"/a.png"), imagePart("file://"+dir+"/a.png"))))
	refusedChat(t, s, showing(imagePart(files.URL+"/b.png")), "its server answered 404")
}

func TestAServerThatTakesNoImagesSaysWhy(t *testing.T) {
	for want, spoil := range map[string]func(*apitest.Options){
		"has no image processor":         func(o *apitest.Options) { delete(o.Files, "preprocessor_config.json") },
		"--language-model-only":          func(o *apitest.Options) { o.Engine.Images.Disable = true },
		"no vision tower":                func(o *apitest.Options) { o.Script.ImageTokenSide = 0 },
		"no special token <|image_pad|>": func(o *apitest.Options) { o.Special = nil },
		"do_resize is false": func(o *apitest.Options) {
			o.Files["preprocessor_config.json"] = `{"processor_class":"Qwen3VLProcessor","do_resize":false}`
		},
	} {
		o := apitest.Options{}.WithImages()
		spoil(&o)
		s := apitest.Start(t, o)
		refusedChat(t, s, showing(imagePart(dataURL(blank(t, 1, 1)))), want)
		assert.Equal(t, "user:aassistant:", promptOf(t, s, showing(`"a"`)))
		assert.Equal(t, "0", s.Do(t, http.MethodGet, "/web/engine", "").Get("max_images").Raw)
	}
}
