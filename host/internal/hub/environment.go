package hub

import (
	"cmp"
	"fmt"
	"math"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// conventions is what differs between the hubs by name or number only.
type conventions struct {
	branch                                      string // the default revision
	cacheVar, endpointVar, tokenVar, timeoutVar string
	endpoint                                    string // the default
	maxFileBytes                                int64  // the largest file that is served over plain HTTP
}

func (h Hub) conventions() conventions {
	if h == ModelScope {
		return conventions{
			branch: "master", endpoint: "https://modelscope.cn", maxFileBytes: math.MaxInt64,
			cacheVar: "MODELSCOPE_CACHE", endpointVar: "MODELSCOPE_ENDPOINT", tokenVar: "MODELSCOPE_API_TOKEN", timeoutVar: "MODELSCOPE_DOWNLOAD_TIMEOUT",
		}
	}
	return conventions{
		branch: "main", endpoint: "https://huggingface.co", maxFileBytes: 50e9,
		cacheVar: "HF_HOME", endpointVar: "HF_ENDPOINT", tokenVar: "HF_TOKEN", timeoutVar: "HF_HUB_DOWNLOAD_TIMEOUT",
	}
}

// environment holds the settings that a hub's Python client reads, with its defaults.
type environment struct {
	hub          Hub
	cacheDir     string
	endpoint     *url.URL
	token        string
	offline      bool
	stallTimeout time.Duration // zero if unset
}

// variables reads environment variables. Nil reads the process's own.
type variables func(string) string

func (v variables) get(key string) string {
	if v == nil {
		return os.Getenv(key)
	}
	return v(key)
}

// path reads a variable that may begin with "~/".
func (v variables) path(key string) string {
	if rest, ok := strings.CutPrefix(v.get(key), "~/"); ok {
		return under(v.get("HOME"), rest)
	}
	return v.get(key)
}

func under(dir, name string) string {
	if dir == "" {
		return ""
	}
	return filepath.Join(dir, name)
}

// hub returns the given hub, or else the one that the environment chooses.
func (v variables) hub(given Hub) (Hub, error) {
	switch {
	case given == HuggingFace, given == ModelScope:
		return given, nil
	case given != "":
		return "", fmt.Errorf("there is no hub %q; choose %s or %s", given, HuggingFace, ModelScope)
	case isTrue(v.get("VLLM_USE_MODELSCOPE")):
		return ModelScope, nil
	}
	return HuggingFace, nil
}

func (v variables) huggingFaceHome() string {
	return cmp.Or(v.path("HF_HOME"), under(cmp.Or(v.path("XDG_CACHE_HOME"), under(v.get("HOME"), ".cache")), "huggingface"))
}

func (v variables) cacheDir(hub Hub) (string, error) {
	dir := cmp.Or(v.path("HF_HUB_CACHE"), v.path("HUGGINGFACE_HUB_CACHE"), under(v.huggingFaceHome(), "hub"))
	if hub == ModelScope {
		dir = cmp.Or(v.path("MODELSCOPE_CACHE"), under(v.get("HOME"), ".cache/modelscope"))
	}
	if dir == "" {
		return "", fmt.Errorf("no folder for the model cache, as HOME is not set; set %s", hub.conventions().cacheVar)
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", fmt.Errorf("model cache: %w", err)
	}
	return dir, nil
}

func readEnvironment(hub Hub, vars variables) (env environment, err error) {
	if env.hub, err = vars.hub(hub); err != nil {
		return environment{}, err
	}
	if env.cacheDir, err = vars.cacheDir(env.hub); err != nil {
		return environment{}, err
	}
	// vLLM applies Hugging Face's switch to both hubs.
	env.offline = isTrue(cmp.Or(vars.get("HF_HUB_OFFLINE"), vars.get("TRANSFORMERS_OFFLINE")))

	names := env.hub.conventions()
	address, token, tokenFile := vars.get(names.endpointVar), vars.get(names.tokenVar), ""
	switch {
	case env.hub == ModelScope:
		if address = strings.TrimSpace(cmp.Or(address, vars.get("MODELSCOPE_DOMAIN"))); address != "" && !strings.Contains(address, "://") {
			address = "https://" + address
		}
	case isTrue(vars.get("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
		token = "" // Every token that Belay can find is an implicit one, HF_TOKEN too.
	default:
		token = cmp.Or(token, vars.get("HUGGING_FACE_HUB_TOKEN"))
		tokenFile = cmp.Or(vars.path("HF_TOKEN_PATH"), under(vars.huggingFaceHome(), "token"))
	}
	if env.endpoint, err = names.parseEndpoint(cmp.Or(address, names.endpoint)); err != nil {
		return environment{}, err
	}
	if env.token, err = names.readToken(token, tokenFile); err != nil {
		return environment{}, err
	}
	if text := vars.get(names.timeoutVar); text != "" {
		seconds, err := strconv.ParseUint(text, 10, 32)
		if err != nil {
			return environment{}, fmt.Errorf("%s is %q; set it to a whole number of seconds", names.timeoutVar, text)
		}
		env.stallTimeout = time.Duration(seconds) * time.Second
	}
	return env, nil
}

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(value))
}

// parseEndpoint never quotes the address, which may hold a password.
func (c conventions) parseEndpoint(address string) (*url.URL, error) {
	endpoint, err := url.Parse(address)
	// After an unescaped '/', '?' or '#' in a password, the part before it would
	// pass for the host, which errors name.
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" ||
		strings.Contains(endpoint.EscapedPath()+endpoint.RawQuery+endpoint.EscapedFragment(), "@") {
		return nil, fmt.Errorf("%s is not an http or https URL; set it like %s, and percent-encode any password", c.endpointVar, c.endpoint)
	}
	return endpoint, nil
}

// readToken returns the given token, or else the one in the file, if any.
func (c conventions) readToken(given, file string) (string, error) {
	if given == "" {
		saved, _ := os.ReadFile(file) // The file is optional.
		given = string(saved)
	}
	token := strings.TrimSpace(given)
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", fmt.Errorf("the hub token holds spaces or other stray characters; check %s", strings.TrimSuffix(c.tokenVar+" or "+file, " or "))
	}
	return token, nil
}
