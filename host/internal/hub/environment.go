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

	endpoint, err := url.Parse(cmp.Or(getenv("HF_ENDPOINT"), "https://huggingface.co"))
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" {
		return environment{}, errors.New("HF_ENDPOINT is not an http or https URL; set it like https://huggingface.co")
	}

	token := cmp.Or(getenv("HF_TOKEN"), getenv("HUGGING_FACE_HUB_TOKEN"))
	if token == "" {
		saved, _ := os.ReadFile(cmp.Or(path("HF_TOKEN_PATH"), under(home, "token"))) // the file is optional
		token = string(saved)
	}
	token = strings.TrimSpace(token)
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return environment{}, errors.New("the hub token holds spaces or other stray characters; check HF_TOKEN or the token file")
	}

	env := environment{cacheDir: cacheDir, endpoint: endpoint, token: token}
	env.offline = slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(getenv("HF_HUB_OFFLINE")))
	if text := getenv("HF_HUB_DOWNLOAD_TIMEOUT"); text != "" {
		seconds, err := strconv.ParseUint(text, 10, 32)
		if err != nil {
			return environment{}, fmt.Errorf("HF_HUB_DOWNLOAD_TIMEOUT is %q; set it to a whole number of seconds", text)
		}
		env.stallTimeout = time.Duration(seconds) * time.Second
	}
	return env, nil
}
