"use strict";

// A foreign key is released only if its own box was ticked. A box that was ticked through the
// table's head, or as part of a range, gets no event of its own.
{
    const oneByOne = new Set();
    document.addEventListener("change", ({target}) => {
        if (target.id === "action-toggle") {
            oneByOne.clear();
        } else if (target.matches(".action-select")) {
            oneByOne[target.checked ? "add" : "delete"](target.value);
        }
    });
    document.addEventListener("formdata", ({target, formData}) => {
        if (target.id === "changelist-form") {
            oneByOne.forEach((value) => formData.append("one_by_one", value));
        }
    });
}

// A second click would replace the answer to the first.
{
    let sent = false;
    document.addEventListener("submit", (event) => {
        if (event.target.id === "lock-confirmation") {
            if (sent) {
                event.preventDefault();
            }
            sent = true;
        }
    });
    window.addEventListener("pageshow", () => (sent = false));
}

// The confirmation is the answer to a POST, which a browser won't send again when Back leads there.
// So its entry in the browser's history is made to stand for the list.
document.addEventListener("DOMContentLoaded", () => {
    const form = document.getElementById("lock-confirmation");
    if (form) {
        history.replaceState(null, "", form.dataset.list);
    }
});
