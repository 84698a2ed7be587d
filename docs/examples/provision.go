// Creates a tenant with one user, and prints the user's creds file.
//
//	CLAIMWARD_URL=... CLAIMWARD_API_TOKEN_FILE=... go run provision.go CUSTOMER KEY
//
// KEY is the job's idempotency key. After a failure, run it again with the same one.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"
)

const tries = 30

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: provision CUSTOMER KEY")
	}
	creds, err := provision(os.Args[1], os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(creds)
}

func provision(customer, key string) (string, error) {
	token, err := os.ReadFile(os.Getenv("CLAIMWARD_API_TOKEN_FILE"))
	if err != nil {
		return "", err
	}
	body, err := json.Marshal(map[string]any{"name": customer, "external_id": customer, "user": struct{}{}})
	if err != nil {
		return "", err
	}
	for range tries {
		request, err := http.NewRequest("POST", os.Getenv("CLAIMWARD_URL")+"/v1/accounts", bytes.NewReader(body))
		if err != nil {
			return "", err
		}
		request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
		request.Header.Set("Idempotency-Key", key)
		response, answer, err := send(request)
		pause := 2
		switch {
		case err != nil:
			// The tenant may exist by now. The same key gets its credentials.
			log.Printf("not confirmed: %v", err)
		case response.StatusCode >= 500:
			log.Printf("not confirmed: %d %s", response.StatusCode, answer)
			if seconds, err := strconv.Atoi(response.Header.Get("Retry-After")); err == nil {
				pause = seconds
			}
		case response.StatusCode >= 300:
			return "", fmt.Errorf("refused: %d %s", response.StatusCode, answer)
		default:
			return credsOf(customer, answer)
		}
		time.Sleep(time.Duration(pause) * time.Second)
	}
	return "", errors.New("gave up; run it again with the same key")
}

func send(request *http.Request) (*http.Response, []byte, error) {
	response, err := (&http.Client{Timeout: 70 * time.Second}).Do(request)
	if err != nil {
		return nil, nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return response, answer, err
}

func credsOf(customer string, answer []byte) (string, error) {
	var tenant struct {
		Account string
		User    *struct{ Creds string }
	}
	if err := json.Unmarshal(answer, &tenant); err != nil {
		return "", err
	}
	if tenant.User == nil {
		return "", fmt.Errorf("%s exists already, as %s", customer, tenant.Account)
	}
	return tenant.User.Creds, nil
}
