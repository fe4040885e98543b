package main

import "github.com/alecthomas/kong"

type commands struct {
	ShowVersion kong.VersionFlag `name:"version" help:"Print the version."`

	Generate    generateCmd    `cmd:"" help:"Continue one or more prompts."`
	Chat        chatCmd        `cmd:"" help:"Hold a conversation in the terminal."`
	Serve       serveCmd       `cmd:"" help:"Serve the OpenAI API, as vllm serve does."`
	RunBatch    runBatchCmd    `cmd:"" help:"Answer a file of requests in OpenAI's batch format."`
	Models      modelsCmd      `cmd:"" help:"List, download and remove the models in the cache."`
	Bench       benchCmd       `cmd:"" help:"Measure prefill and decode rates."`
	Conformance conformanceCmd `cmd:"" help:"Prove a platform plugin correct."`
	Plugins     pluginsCmd     `cmd:"" help:"List the platform plugins, and why any is unusable."`
	Version     versionCmd     `cmd:"" help:"Print the version."`
}
