package openai

import (
	"errors"
	"net/http"
	"path/filepath"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
)

// startProfile reads no body, although vLLM's benchmark sends a completion's.
func (a *api) startProfile(x *httpapi.Exchange) error {
	if err := a.Engine.StartProfile(); err != nil {
		return err
	}
	x.RespondEmpty(http.StatusOK)
	return nil
}

func (a *api) stopProfile(x *httpapi.Exchange) error {
	path, err := a.Engine.StopProfile()
	if errors.Is(err, host.ErrNotProfiling) {
		return httpapi.Errorf(http.StatusBadRequest, "", "%v; POST /start_profile first", err)
	} else if err != nil {
		return err
	}
	return x.Respond(http.StatusOK, map[string]string{"trace": filepath.Base(path)})
}
