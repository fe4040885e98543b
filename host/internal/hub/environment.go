package hub

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// environment holds the settings that huggingface_hub reads, with its defaults.
type environment struct {
	cacheDir     string
	endpoint     *url.URL
	token        string
	offline      bool
	modelScope   bool          // the user wants another hub, which Belay cannot read
	stallTimeout time.Duration // zero if unset
}

func readEnvironment(getenv func(string) string) (environment, error) {
	if getenv == nil {
		getenv = os.Getenv
	}
	under := func(dir, name string) string {
		if dir == "" {
			return ""
		}
		return filepath.Join(dir, name)
	}
	path := func(key string) string {
		if rest, ok := strings.CutPrefix(getenv(key), "~/"); ok {
			return under(getenv("HOME"), rest)
		}
		return getenv(key)
	}
	userCache := cmp.Or(path("XDG_CACHE_HOME"), under(getenv("HOME"), ".cache"))
	home := cmp.Or(path("HF_HOME"), under(userCache, "huggingface"))
	cacheDir := cmp.Or(path("HF_HUB_CACHE"), path("HUGGINGFACE_HUB_CACHE"), under(home, "hub"))
	if cacheDir == "" {
		return environment{}, errors.New("no folder for the model cache, as HOME is not set; set HF_HOME")
	}
	cacheDir, err := filepath.Abs(cacheDir)
	if err != nil {
		return environment{}, fmt.Errorf("model cache: %w", err)
	}

	env := environment{
		cacheDir:   cacheDir,
		offline:    isTrue(cmp.Or(getenv("HF_HUB_OFFLINE"), getenv("TRANSFORMERS_OFFLINE"))),
		modelScope: isTrue(getenv("VLLM_USE_MODELSCOPE")),
	}
	if env.endpoint, err = parseEndpoint(cmp.Or(getenv("HF_ENDPOINT"), "https://huggingface.co")); err != nil {
		return environment{}, err
	}
	// Every token that Belay can find is an implicit one, HF_TOKEN too.
	if !isTrue(getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
		given := cmp.Or(getenv("HF_TOKEN"), getenv("HUGGING_FACE_HUB_TOKEN"))
		if env.token, err = readToken(given, cmp.Or(path("HF_TOKEN_PATH"), under(home, "token"))); err != nil {
			return environment{}, err
		}
	}
	if text := getenv("HF_HUB_DOWNLOAD_TIMEOUT"); text != "" {
		seconds, err := strconv.ParseUint(text, 10, 32)
		if err != nil {
			return environment{}, fmt.Errorf("HF_HUB_DOWNLOAD_TIMEOUT is %q; set it to a whole number of seconds", text)
		}
		env.stallTimeout = time.Duration(seconds) * time.Second
	}
	return env, nil
}

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(value))
}

// parseEndpoint never quotes the address, which may hold a password.
func parseEndpoint(address string) (*url.URL, error) {
	endpoint, err := url.Parse(address)
	// After an unescaped '/', '?' or '#' in a password, the part before it would
	// pass for the host, which errors name.
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" ||
		strings.Contains(endpoint.EscapedPath()+endpoint.RawQuery+endpoint.EscapedFragment(), "@") {
		return nil, errors.New("HF_ENDPOINT is not an http or https URL; set it like https://huggingface.co, and percent-encode any password")
	}
	return endpoint, nil
}

// readToken returns the given token, or else the one in the file, if any.
func readToken(given, file string) (string, error) {
	if given == "" {
		saved, _ := os.ReadFile(file) // The file is optional.
		given = string(saved)
	}
	token := strings.TrimSpace(given)
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", errors.New("the hub token holds spaces or other stray characters; check HF_TOKEN or the token file")
	}
	return token, nil
}
